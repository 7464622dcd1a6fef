"""One layer or operation of a Keras model, and the open table of the functions that convert them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from nnwrap.core import dtypes
from nnwrap.core.fields import shown
from nnwrap.errors import ConfigError, Error
from nnwrap.graph import Tensor, names, nested
from nnwrap.interchange.keras import penalties
from nnwrap.interchange.keras.options import Options
from nnwrap.interchange.keras.translation import Placed, Translation
from nnwrap.layers import Anonymous, Layer
from nnwrap.layers.blocks import within_limit
from nnwrap.layers.layouts import Layout

Apply = Callable[..., Any]  # takes the Keras layer's call arguments, and gives its output
MODELS = ("keras.Sequential", "keras.Functional")
_FIRST_ARGUMENTS = ("inputs", "x", "sequences")
_VARIABLE_DTYPES = {"float32": "float32", "float64": "float64", "mixed_float16": "float32", "mixed_bfloat16": "float32"}


class _Converter(NamedTuple):
    convert: Callable[["KerasLayer"], Apply]
    keeps_mask: bool


_converters: dict[str, _Converter] = {}


def keras_converter[Convert: Callable[["KerasLayer"], Apply]](
    *classes: str, keeps_mask: bool = False
) -> Callable[[Convert], Convert]:
    """A decorator that registers a function as the converter of these Keras classes.

    Name a custom class as Keras registered it ("package>Name"), or else by its bare name, and a built-in one as
    "keras.layers.Dense" or "keras.ops.Add". The function takes a `KerasLayer`, reads its options, and returns a
    function from the call's arguments to its output. If that has a parameter `mask`, it gets its input's mask there.
    With `keeps_mask` the output has that mask too, as under Keras's `supports_masking`.
    """

    def register(convert: Convert) -> Convert:
        _converters.update(dict.fromkeys(classes, _Converter(convert, keeps_mask)))
        return convert

    return register


class AlreadyReportedError(Exception):
    """A layer has no output, for a reason that is among the import's problems."""


class KerasLayer(Options):
    """What a converter is given: one Keras layer's options, and the means to add the layers that stand for it.

    Read each option with `option(name, type, default)`, insist on a value with `require(name=value)`, or pass over one
    that changes no result with `ignore(name)`. Any other option stops the import, by name. Initializers and seeds need
    no reading, since the weights come from the file.
    """

    def __init__(self, entry: object, translation: Translation, group: str, scope: str) -> None:
        """`group` is where the file has its weights."""
        super().__init__(entry)
        self.translation, self.group, self.scope = translation, group, scope
        self.label = f"{scope} ({self.kind.removeprefix('keras.layers.')})"
        self.frozen = not self.option("trainable", bool, True) or translation.frozen
        self.apply: Apply | None = None
        self._keeps_mask = False
        self.ignore("name", "seed", *(name for name in self.config if name.endswith("_initializer")))

    # For converters

    def add(self, layer: Layer, role: str = "", layout: Layout | None = None) -> Apply:
        """Put a new layer into the model under the Keras layer's name, or with a `role` inside that scope.

        Returns the function that calls it. Its weights come from the file, by its `keras_layout` or else by `layout`.
        """
        layer.scope, layer.frozen = self.translation.claim(names.join(self.scope, role)), self.frozen
        self.translation.placed.append(Placed(layer, self.group, layout, self.label))
        within_limit(len(self.translation.placed))
        return lambda *args, **kwargs: layer(*args, training=self.translation.training, **kwargs)

    def formula(self, exp: str, *inputs: Tensor, role: str = "") -> Any:
        """The value of a formula of `x`, or of `x[0]`, `x[1]` and so on. It is added as an Anonymous layer."""
        return self.add(Anonymous(exp), role)(*inputs)

    def penalties(self, same_axes: bool = True, **slots: str | list[str]) -> dict[str, Any]:
        """A layer's `regularizers` and `constraints` as keywords, given the slots of each Keras weight.

        An example is `Dense(4, **layer.penalties(kernel="weight"))`. Unless the parameters have the `same_axes` as
        those weights, a constraint on a norm is refused.
        """
        allowed = penalties.CONSTRAINTS if same_axes else penalties.ELEMENTWISE_CONSTRAINTS
        tables: dict[str, Any] = {"regularizer": penalties.REGULARIZERS, "constraint": allowed}
        found: dict[str, Any] = {}
        for kind, table in tables.items():
            for weight, own in slots.items():
                if rules := penalties.rules(self, f"{weight}_{kind}", table):
                    found.setdefault(f"{kind}s", {}).update(dict.fromkeys(nested.leaves(own), rules))
        return found

    def data_format(self) -> Literal["NHWC", "NCHW"]:
        """The option `data_format`, as nnwrap spells it."""
        given = self.option("data_format", Literal["channels_last", "channels_first"], "channels_last")
        return "NHWC" if given == "channels_last" else "NCHW"

    def note(self, message: str) -> None:
        """Add a line about this layer to the import's report."""
        self.translation.notes[f"{self.label}: {message}"] = None

    def inner(self, option: str, group: str, role: str) -> "KerasLayer":
        """The Keras layer that an option holds, whose weights are in that group of this one's. `convert` it next."""
        entry = self.option(option, dict)
        return KerasLayer(entry, self.translation, f"{self.group}/{group}", names.join(self.scope, role))

    def convert(self, converter: Callable[["KerasLayer"], Apply] | None = None) -> "KerasLayer":
        """Read its options with the converter of its class, or with this one, and return it, ready to be called."""
        found = _Converter(converter, False) if converter else _converters.get(self.kind)
        if found is None:
            self._report(self._why_unknown())
            return self
        try:
            self._read_shared_options()
            apply = found.convert(self)
        except Error as error:
            self._report(*self.faults(finished=False), str(error))
            return self
        self._report(*self.faults())
        if not self.faults():
            self.apply, self._keeps_mask = apply, found.keeps_mask
        return self

    def takes_mask(self) -> bool:
        """Whether its result depends on a mask."""
        return self.apply is not None and "mask" in inspect.signature(self.apply).parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Its output for a call's arguments, with modes, dtypes and masks handled as Keras handles them."""
        if self.apply is None:
            raise AlreadyReportedError
        translation, outer_mode = self.translation, self.translation.training
        translation.n_calls = within_limit(translation.n_calls + 1)
        training = kwargs.pop("training", None)
        if training is not None and translation.behaviour.calls_keep_their_mode:
            translation.training = bool(training)
        try:
            return self._applied(self.apply, args, kwargs)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            # The arguments are the file's, so they may be of any kind.
            self._report(str(error) if isinstance(error, Error) else f"it cannot be called with these inputs: {error}")
            raise AlreadyReportedError from error
        finally:
            translation.training = outer_mode

    # Inside

    def _report(self, *faults: str) -> None:
        self.translation.problems.update({f"{self.label}: {fault}": None for fault in faults})

    def _why_unknown(self) -> str:
        if self.kind == "keras.layers.Lambda":
            return "it holds Python code, which is never run. In Keras, write it with layers or keras.ops."
        if self.kind.startswith("keras."):
            return "this class is not supported"
        if self.kind.endswith("NnwrapLayer"):
            return "it is from nn.to_keras. Load the file with Keras, and save that layer's to_network()."
        return f"this custom class has no converter. Register one with nn.interchange.keras_converter({self.kind!r})."

    def _read_shared_options(self) -> None:
        if self.kind in MODELS:
            self.ignore("dtype")  # each of its layers has its own
        elif not self.kind.startswith("keras.ops.") and self.kind != "keras.layers.InputLayer":
            self._read_dtype()
            self.require(activity_regularizer=None, quantization_config=None, autocast=True)

    def _read_dtype(self) -> None:
        """The model has one dtype, which its first layer sets."""
        policy = self.option("dtype", Any, None)
        if isinstance(policy, dict) and isinstance(inner := policy.get("config"), dict):
            policy = inner["name"] if inner.keys() == {"name"} else inner
        if policy is None:
            return
        if (dtype := _VARIABLE_DTYPES.get(str(policy))) is None:
            self._refused.append(f"the dtype {shown(policy)} is not supported")
            return
        self.translation.dtype = self.translation.dtype or dtype
        if dtype != self.translation.dtype:
            self._refused.append(f"its dtype is {dtype}, but that of the layers before is {self.translation.dtype}")
        elif dtype != policy:
            self.translation.notes[f"the layers that ran as {policy} run in float32, which their weights are"] = None

    def _applied(self, apply: Apply, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masks = self.translation.masks
        args = args or tuple(kwargs.pop(name) for name in _FIRST_ARGUMENTS if name in kwargs)
        if not self.kind.startswith("keras.ops.") and self.kind not in MODELS:
            args, kwargs = nested.mapped(self._in_own_dtype, (args, kwargs))
        own = masks[args[0]] if args and isinstance(args[0], Tensor) else None
        given = kwargs.pop("mask", None)
        if nested.leaves(given):
            kwargs["mask"] = given
        elif self.takes_mask() and own is not None:
            if sum(any(isinstance(x, Tensor) for x in nested.leaves(each)) for each in (*args, *kwargs.values())) == 1:
                kwargs["mask"] = own
            else:
                self.note("it does not see its input's mask, since Keras passes none to a call with a second tensor")
        self._check_arguments(apply, kwargs)
        output = apply(*args, **kwargs)
        if self._keeps_mask and isinstance(output, Tensor):
            masks[output] = self.translation.mask_after(args[0], kwargs.get("mask"))
        return output

    @staticmethod
    def _check_arguments(apply: Apply, kwargs: Mapping[str, object]) -> None:
        known = inspect.signature(apply).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        if unknown := [name for name in kwargs if name not in known and not takes_any]:
            raise ConfigError(f"the call argument {', '.join(unknown)} is not supported")

    def _in_own_dtype(self, x: object) -> object:
        dtype = self.translation.dtype or "float32"
        if not isinstance(x, Tensor) or x.dtype not in dtypes.FLOATS or x.dtype == dtype:
            return x
        y = self.formula(f"cast(x, {dtype!r})", x, role="cast")
        self.translation.masks[y] = self.translation.masks[x]
        return y
