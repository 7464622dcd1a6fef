"""Running a program in an ONNX Runtime session. One session serves every size."""

import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import ClassVar

import numpy as np
import onnxruntime

from nnwrap.backends.base import Backend, Runner, State
from nnwrap.backends.kernels import Rewrite
from nnwrap.backends.numpy.kernels import evaluate
from nnwrap.backends.onnx.graph import Graph, Value
from nnwrap.backends.onnx.kernels import INT8_BLOCK, RUNTIME_DOMAIN, has_kernel
from nnwrap.backends.onnx.writer import Writer
from nnwrap.backends.quantized import in_integers
from nnwrap.compiler import Program
from nnwrap.core.dtypes import Array, to_numpy
from nnwrap.core.extras import optional
from nnwrap.errors import BackendError
from nnwrap.graph import Dim, Node, Op, Tensor, Variable
from nnwrap.graph.dims import Binding
from nnwrap.ops.quantized import QUANTIZED_PRODUCT

_LARGEST_INLINE = 1024  # bytes. Larger arrays are handed over beside the model, which cannot pass 2 GiB.
_FATAL_ONLY = 4  # its errors are raised, and need not be logged too


def _passed_as(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype  # which its Python interface cannot take or give


def _quantized(node: Node, _: object) -> Sequence[Tensor] | None:
    has_own_kernel = not node.attrs["rounds_inputs"] and not node.inputs[0].shape[1] % INT8_BLOCK
    return None if has_own_kernel else in_integers(node)


class _Session:
    """A program with the values that its variables have now, apart from those in `fed`.

    The runtime packs constant weights for its kernels, which makes a small product twice as fast.
    """

    def __init__(self, program: Program, state: State, fed: Container[Variable]) -> None:
        self.constants = {variable: state[variable] for variable in program.read if variable not in fed}
        self.variables = [variable for variable in program.written + program.read if variable not in self.constants]
        writer = Writer(self._constant)
        g, tensors = writer.graph, [*self.variables, *program.feeds, *program.keys]
        inputs = [g.value("input", _passed_as(x.dtype)) for x in tensors]
        for x, value in zip(tensors, inputs, strict=True):
            writer.values[x] = value.cast(x.dtype)
            for axis, size in enumerate(x.dims):
                if isinstance(size, Dim) and size.symbol:
                    g.symbols.setdefault(size.symbol, (value, axis))
        results = program.block.outputs
        outputs = [g.op("Identity", y.cast(_passed_as(y.dtype))) for y in writer.write(results)]
        self._inputs = [(value.name, to_numpy(value.dtype)) for value in inputs]
        self._outputs = [to_numpy(y.dtype) for y in results]
        graph = g.onnx.helper.make_graph(
            g.nodes,
            "program",
            [g.declared(value, x.shape) for value, x in zip(inputs, tensors, strict=True)],
            [g.declared(value, y.shape) for value, y in zip(outputs, results, strict=True)],
        )
        self._session = self._opened(g, graph)

    def _constant(self, g: Graph, variable: Variable) -> Value:
        array = self.constants[variable].astype(_passed_as(variable.dtype), copy=False)
        return g.constant(array, f"variable {variable.serial}").cast(variable.dtype)

    def _opened(self, g: Graph, graph: object) -> onnxruntime.InferenceSession:
        model, options = g.model(graph), onnxruntime.SessionOptions()  # type: ignore[arg-type]
        model.opset_import.add(domain=RUNTIME_DOMAIN, version=1)
        options.log_severity_level = _FATAL_ONLY
        self._beside = {}  # kept, since the runtime may read them in place
        for name, array in ((name, array) for name, array in g.arrays.items() if name in g.read):
            if array.nbytes <= _LARGEST_INLINE or array.dtype.kind == "V":
                model.graph.initializer.append(g.onnx.numpy_helper.from_array(array, name))
                continue
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=g.code(array.dtype.name))
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
            self._beside[name] = onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
        options.add_external_initializers(list(self._beside), list(self._beside.values()))
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, values: Sequence[Array]) -> list[Array]:
        feeds = {name: np.asarray(x, dtype) for (name, dtype), x in zip(self._inputs, values, strict=True)}
        pairs = zip(self._session.run(None, feeds), self._outputs, strict=True)
        return [y.astype(dtype, copy=False) for y, dtype in pairs]


class OnnxRuntimeBackend(Backend[Array]):
    """ONNX Runtime on a CPU. Variables are NumPy arrays, which are replaced and never overwritten."""

    name, eager, trains, opens_every_size = "onnxruntime", False, False, True
    longest_sum = math.inf  # its kernels add long sums in float64
    bytes_per_step = 20_000
    rewrites: ClassVar[dict[Op, Rewrite]] = {QUANTIZED_PRODUCT: _quantized}
    evaluate = staticmethod(evaluate)

    def __init__(self, device: str | None, precision: str) -> None:
        optional("onnx", "onnxruntime")
        super().__init__(device, precision)

    def store(self, array: Array, old: Array | None) -> Array:
        """A copy in C order."""
        return np.array(array, order="C")

    def supports(self, node: Node) -> bool:
        """Whether ONNX can say this node."""
        return has_kernel(node)

    def keeps_sizes_open(self) -> bool:
        """Always."""
        return True

    def open_runner(self, program: Program) -> Callable[[Binding], Runner]:
        """The same runner for all sizes."""
        run = self.runner(program)
        return lambda sizes: run

    def runner(self, program: Program, repeats: int | None = None) -> Runner:
        """A session is made at the first run, and again when a constant is set. One that is set often is fed."""
        n, changes = len(program.written), Counter[Variable]()
        session: _Session | None = None

        def run(state: State, feeds: Sequence[Array]) -> Sequence[Array]:
            nonlocal session
            if not program.block.outputs:
                return []
            changed = [v for v, value in session.constants.items() if state[v] is not value] if session else []
            try:
                if changed or session is None:
                    changes.update(changed)
                    session = None  # so that two are never held
                    session = _Session(program, state, {variable for variable in changes if changes[variable] > 1})
                results = session([*(state[variable] for variable in session.variables), *feeds])
            except Exception as error:
                if not type(error).__module__.startswith("onnxruntime"):  # its errors have no base of their own
                    raise
                raise BackendError(f"ONNX Runtime cannot run this model: {error}") from error
            state.update(zip(program.written, results, strict=False))
            return results[n:]

        return run


BACKEND = OnnxRuntimeBackend
