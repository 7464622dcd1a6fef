"""The TensorFlow backend: each program is compiled by XLA, in a graph and session of the backend's own.

A session is the cheapest way into TensorFlow. XLA's programs are freed only with their session, so when too many of
them are no longer used, the variables move to a new one.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from nnwrap.backends.base import Runner, State
from nnwrap.backends.codegen import InterruptedWriteError
from nnwrap.backends.heap import keeping_block
from nnwrap.backends.kernels import Kernel, Rewrite
from nnwrap.backends.private import entry_point
from nnwrap.backends.tensorflow import tuning
from nnwrap.backends.tensorflow.cutting import cut
from nnwrap.backends.tensorflow.kernels import KERNELS
from nnwrap.backends.tensorflow.open_sizes import shapes_of, traced_function
from nnwrap.backends.tensorflow.rewrites import REWRITES, runs_outside_xla
from nnwrap.backends.xla.backend import XlaBackend
from nnwrap.compiler import Block, Program
from nnwrap.compiler.schedule import peak_bytes
from nnwrap.core.dtypes import Array
from nnwrap.core.interrupts import Uninterrupted
from nnwrap.graph import Op, Tensor

_SETTINGS_LOCK = threading.RLock()


class _Resource:
    """A variable in the session."""

    def __init__(self, backend: "TensorFlowBackend", like: Array) -> None:
        self.backend, self.shape, self.dtype = backend, like.shape, tf.as_dtype(like.dtype)
        self.add_to_graph()

    def add_to_graph(self) -> None:
        with self.backend.building() as graph:
            name = graph.unique_name("variable")
            self.handle = tf.raw_ops.VarHandleOp(dtype=self.dtype, shape=self.shape, shared_name=name)
            self.feed = tf.raw_ops.Placeholder(dtype=self.dtype, shape=self.shape)
            self.load = self.write(self.feed)
            self.value = self.read()
            destroy = tf.raw_ops.DestroyResourceOp(resource=self.handle)
        self.on_drop = weakref.finalize(self, self.backend.dropped.append, destroy)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self.shape)
        return value

    def write(self, value: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


class _Call:
    """A program in the current session, once it has been run there, and about how many bytes it holds."""

    def __init__(self, memory: int) -> None:
        self.memory = memory
        self.function: Kernel | None = None


def _compiled(
    function: Kernel, values: Sequence[tf.Tensor], written: Sequence[_Resource] = (), jit: bool = True
) -> list[tf.Tensor]:
    """Add a call of `function` to the graph. Its first results go to `written`, and the others are returned."""

    def call() -> list[tf.Tensor]:
        results = function(*(x.read() if isinstance(x, _Resource) else x for x in values))
        for resource, value in zip(written, results, strict=False):
            resource.write(value)
        return [tf.convert_to_tensor(y) for y in results[len(written) :] or [0]]  # a run must fetch something

    return list(tf.function(call, jit_compile=True, autograph=False)() if jit else call())


class TensorFlowBackend(XlaBackend[_Resource]):
    """TensorFlow, with XLA."""

    name, kernels = "tensorflow", KERNELS
    rewrites: ClassVar[dict[Op, Rewrite]] = REWRITES
    bytes_per_step = tuning.BYTES_PER_STEP

    def __init__(self, device: str | None, precision: str) -> None:
        super().__init__(device, precision)
        self._device = "/device:CPU:0" if self.gpu is None else f"/device:GPU:{self.gpu}"
        config = config_pb2.ConfigProto(inter_op_parallelism_threads=-1, allow_soft_placement=True)  # in the caller
        # The first session of a process makes the thread pool that all of TensorFlow then shares.
        config.intra_op_parallelism_threads = tf.config.threading.get_intra_op_parallelism_threads()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.gpu_options.allow_growth = self.gpu is not None and self._grows()
        if self.gpu is None:
            config.device_count["GPU"] = 0
        self._config, self._session = config, tf.compat.v1.Session(graph=tf.Graph(), config=config)
        self._resources, self._calls = weakref.WeakSet[_Resource](), weakref.WeakSet[_Call]()
        self._compiled_memory = 0  # of all the programs that this session has had
        # The session prepares each distinct run at a cost, so stores wait here and go in together.
        self._stored: dict[_Resource, Array] = {}
        self.dropped: list[tf.Operation] = []

    def _grows(self) -> bool:
        return bool(tf.config.experimental.get_memory_growth(tf.config.get_visible_devices("GPU")[self.gpu]))

    def count_gpus(self) -> int:
        """How many GPUs TensorFlow can use."""
        return len(tf.config.get_visible_devices("GPU"))

    @contextmanager
    def building(self) -> Iterator[tf.Graph]:
        """Add ops to this backend's graph."""
        with self._session.graph.as_default() as graph, tf.device(self._device):
            yield graph

    def _flush(self) -> None:
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        self._session.run([dropped, [x.load for x in self._stored]], {x.feed: y for x, y in self._stored.items()})
        self._stored.clear()

    def _free_dropped_programs(self) -> None:
        """Move to a new session, if that frees enough to repay compiling the programs in use again."""
        in_use = sum(call.memory for call in self._calls)
        if self._compiled_memory - in_use <= max(tuning.UNUSED_PROGRAM_MEMORY, in_use // 4):
            return
        resources = list(self._resources)
        values = self.fetch(resources)
        with Uninterrupted():
            for call in self._calls:
                call.function = None
            self._calls.clear()
            self._session.close()
            self._session, self._compiled_memory = tf.compat.v1.Session(graph=tf.Graph(), config=self._config), 0
            self._stored, self.dropped = dict(zip(resources, values, strict=True)), []
            for resource in resources:
                resource.on_drop.detach()
                resource.add_to_graph()
        gc.collect()  # a graph is full of reference cycles

    def store(self, array: Array, old: _Resource | None) -> _Resource:
        """Assign to the same resource, which compiled functions hold on to."""
        resource = old or _Resource(self, array)
        self._resources.add(resource)
        self._stored[resource] = np.array(array, order="C")
        return resource

    def fetch(self, values: Sequence[_Resource]) -> list[Array]:
        """Copies on the host."""
        live = [x for x in values if x not in self._stored]
        found = dict(zip(live, self._session.run([x.value for x in live]) if live else (), strict=True))
        return [np.asarray(found[x]) if x in found else self._stored[x].copy() for x in values]

    def unwrap(self, value: _Resource) -> tf.Tensor:
        """The value as an eager tensor."""
        with tf.device(self._device):
            return tf.identity(tf.constant(self.fetch([value])[0]))

    def loop(
        self, body: Kernel, carries: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], length: int, reverse: bool
    ) -> Sequence[tf.Tensor]:
        """`tf.while_loop`, which fills one TensorArray for each stacked result."""
        n = len(carries)
        step = tf.function(body, autograph=False).get_concrete_function(
            *(tf.TensorSpec(x.shape, x.dtype) for x in carries), *(tf.TensorSpec(x.shape[1:], x.dtype) for x in xs)
        )
        stacks = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in step.outputs[n:]]

        def advance(count: tf.Tensor, carries: Sequence[tf.Tensor], stacks: Sequence[tf.TensorArray]) -> object:
            i = length - 1 - count if reverse else count
            results = step(*carries, *(tf.gather(x, i) for x in xs))
            return count + 1, list(results[:n]), [a.write(i, y) for a, y in zip(stacks, results[n:], strict=True)]

        start = 0, [tf.convert_to_tensor(x) for x in carries], stacks
        _, carries, stacks = tf.while_loop(lambda count, *_: count < length, advance, start)
        return [*carries, *(stack.stack() for stack in stacks)]

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        # TensorFlow has only global switches for these. They are read while it traces and compiles, in the first call.
        with _SETTINGS_LOCK:
            tf32, eagerly = (
                tf.config.experimental.tensor_float_32_execution_enabled(),
                tf.config.functions_run_eagerly(),
            )
            tf.config.experimental.enable_tensor_float_32_execution(self.precision != "float32")
            tf.config.run_functions_eagerly(False)
            try:
                yield
            finally:
                tf.config.experimental.enable_tensor_float_32_execution(tf32)
                tf.config.run_functions_eagerly(eagerly)

    def steps_per_call(self, program: Program) -> int:
        """One, if part of a step is faster outside XLA, which it cannot leave inside a loop."""
        apart = self.gpu is None and any(map(runs_outside_xla, program.block.steps))
        return 1 if apart else super().steps_per_call(program)

    def native_function(self, block: Block) -> Kernel:
        """A `tf.function` that XLA compiles for each shape that it is run on."""

        def call(*values: tf.Tensor) -> list[tf.Tensor]:
            function_of = partial(traced_function, backend=self, sizes=block.sizes(shapes_of(values)).values)
            if self.gpu is None:
                return self._in_parts(block, values, (), function_of)
            return _compiled(function_of(block), values)

        signature = [tf.TensorSpec(x.shape, x.dtype) for x in block.inputs]
        return tf.function(call, autograph=False).get_concrete_function(*signature)  # type: ignore[no-any-return]

    def wait(self, values: Sequence[tf.Tensor]) -> None:
        """On a GPU, for all its work."""
        if self.gpu is not None:
            tf.test.experimental.sync_devices()

    def _in_parts(
        self,
        block: Block,
        values: Sequence[tf.Tensor],
        written: Sequence[_Resource],
        function_of: Callable[[Block], Kernel],
    ) -> list[tf.Tensor]:
        *early, last = cut(block, runs_outside_xla)
        known: dict[Tensor, tf.Tensor] = dict(zip(block.inputs, values, strict=True))
        results: Sequence[tf.Tensor] = ()
        for i, part in enumerate(early):
            if part.outputs:
                with tf.control_dependencies(results):  # so that every read of a variable is before the writes
                    results = _compiled(function_of(part), [known[x] for x in part.inputs], jit=not i % 2)
                known.update(zip(part.outputs, results, strict=True))
        with tf.control_dependencies(results):
            return _compiled(function_of(last), [known[x] for x in last.inputs], written)

    def _callable(
        self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]], resources: list[_Resource]
    ) -> Kernel:
        with self.building():
            fed = list(zip(program.block.inputs[len(resources) :], shapes, strict=True))
            feeds = [tf.raw_ops.Placeholder(dtype=x.dtype, shape=shape) for x, shape in fed]
            if not program.repeats and self.gpu is None and any(map(runs_outside_xla, program.block.steps)):
                results = self._in_parts(
                    program.block, [*resources, *feeds], resources[: len(program.written)], self.function_of
                )
            else:
                results = _compiled(function, [*resources, *feeds], resources[: len(program.written)])
        options = config_pb2.CallableOptions(feed=[x.name for x in feeds], fetch=[y.name for y in results])
        if make_callable := entry_point(self._session, "_make_callable_from_options"):  # 10 us a call, not over 100
            return make_callable(options)  # type: ignore[no-any-return]
        return self._session.make_callable(list(results), feeds)  # type: ignore[no-any-return]

    def compile(self, function: Kernel, program: Program, shapes: Sequence[tuple[int, ...]]) -> Runner:
        """Trace the function at the first run, when its variables exist."""
        n_outputs = len(program.block.outputs) - len(program.written)
        call = _Call(self.memory(program))

        def results(function: Kernel, feeds: Sequence[Array]) -> Sequence[Array]:
            if self._stored:
                self._flush()
            try:
                return [np.asarray(y) for y in function(*feeds)[:n_outputs]]
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):  # XLA refused to compile it
                raise
            except tf.errors.OpError as error:
                raise InterruptedWriteError from error

        def run(state: State, feeds: Sequence[Array]) -> Sequence[Array]:
            if call.function:
                return results(call.function, feeds)
            self._free_dropped_programs()
            with self._own_settings():
                resources = [state[x] for x in program.written + program.read]
                compiled = self._callable(function, program, shapes, resources)
                temporaries = tuning.TEMPORARIES_PER_PEAK * peak_bytes(program.block)
                call.function = keeping_block(compiled, temporaries) if self.gpu is None else compiled
                self._calls.add(call)
                self._compiled_memory += call.memory
                return results(call.function, feeds)

        return run


BACKEND = TensorFlowBackend
