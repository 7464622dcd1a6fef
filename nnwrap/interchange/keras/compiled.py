"""The arguments of Keras's `compile` as a `train` section. Only what computes the same here is carried over."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nnwrap.core.fields import NonNegative, read, shown
from nnwrap.costs.cost import Cost
from nnwrap.errors import ConfigError, Error
from nnwrap.graph import Tensor
from nnwrap.interchange.keras.options import Options, plain
from nnwrap.optimizers import Optimizer


class Output(NamedTuple):
    """One of the new model's outputs. `squash` is the softmax or sigmoid that ends it in Keras, if one does."""

    name: str
    tensor: Tensor
    masked: bool
    squash: Literal["softmax", "sigmoid"] | None
    stripped: bool  # here it ends before that


# Keras's names for a loss or a metric as a class, a function or a word, in lower case and without underscores.
_ERRORS = {"meansquarederror": "MSE", "mse": "MSE", "meanabsoluteerror": "MAE", "mae": "MAE", "huber": "Huber"}
_CROSS_ENTROPIES = {
    **dict.fromkeys(("categoricalcrossentropy", "sparsecategoricalcrossentropy"), "softmax"),
    **dict.fromkeys(("binarycrossentropy", "bce"), "sigmoid"),
}
_ERROR_METRICS = {"meanabsoluteerror": "MAE", "mae": "MAE", "rootmeansquarederror": "RMSE"}
_ACCURACIES = ("accuracy", "acc", "categoricalaccuracy", "sparsecategoricalaccuracy", "binaryaccuracy")
# For each optimizer, its name here and those of its options.
_BETAS = {"beta_1": "beta1", "beta_2": "beta2", "epsilon": "epsilon"}
_OPTIMIZERS = {
    "sgd": ("SGD", {"momentum": "momentum", "nesterov": "nesterov"}),
    "rmsprop": ("RMSProp", {"rho": "decay", "momentum": "momentum", "epsilon": "epsilon"}),
    "adamax": ("Adamax", _BETAS),
    "adam": ("Adam", _BETAS),
    "adamw": ("AdamW", _BETAS | {"weight_decay": "weight_decay"}),
}
_CLIPPING = {"clipnorm": "clip_norm", "global_clipnorm": "global_clip_norm", "clipvalue": "clip_value"}


def train_section(compiled: object, outputs: Sequence[Output]) -> tuple[dict[str, Any], list[str]]:
    """The `train` section for a model's `compile_config`, and a line for each setting that is left out."""
    if not compiled:
        return {}, []
    settings = Options({"config": compiled})
    settings.ignore("run_eagerly", "steps_per_execution", "jit_compile", "auto_scale_loss")
    loss, weights, metrics, optimizer = (
        settings.option(name, Any, None) for name in ("loss", "loss_weights", "metrics", "optimizer")
    )
    settings.require(weighted_metrics=None)
    train: dict[str, Any] = {}
    left = [f"left out: {fault}" for fault in settings.faults()]
    try:  # all the costs or none, since a part of them would train another model
        parts = zip(outputs, _by_output(loss, outputs), _by_output(weights, outputs), strict=True)
        train["cost"] = {y.name: _cost(entry, weight, y) for y, entry, weight in parts if entry is not None}
    except Error as error:
        left.append(f"the loss is left out: {error}")
    try:
        train["metrics"] = _metrics(metrics, outputs, left)
    except Error as error:
        left.append(f"the metrics are left out: {error}")
    if len(outputs) == 1:
        train = {key: by_name.get(outputs[0].name) for key, by_name in train.items()}
    if optimizer is not None:
        try:
            train["optimizer"] = _optimizer(optimizer)
            left.append("the optimizer's state is left out, so it starts afresh")
        except Error as error:
            left.append(f"the optimizer is left out: {error}")
    return {key: value for key, value in train.items() if value}, left


def _by_output(setting: object, outputs: Sequence[Output]) -> list[Any]:
    """A setting that is given once, in a list or by name, as one item for each output."""
    if isinstance(setting, Mapping) and "class_name" not in setting:
        if not setting.keys() <= {y.name for y in outputs}:
            raise ConfigError(f"{shown(list(setting))} are not all names of outputs")
        return [plain(setting.get(y.name)) for y in outputs]
    items = setting if isinstance(setting, list) else [setting] * len(outputs)
    if len(items) != len(outputs):
        raise ConfigError(f"there are {len(items)} for {len(outputs)} outputs")
    return items


def _named(entry: object) -> tuple[str, Options]:
    """The folded name and the options of a loss, a metric or an optimizer that is Keras's own."""
    if isinstance(entry, dict) and entry.get("class_name") == "function":
        if not str(entry.get("module")).startswith("keras."):
            raise ConfigError(f"{shown(entry.get('config'))} is a custom function")
        entry = entry.get("config")
    given = Options({"module": "keras", "class_name": entry, "config": {}} if isinstance(entry, str) else entry)
    if not given.kind.startswith("keras."):
        raise ConfigError(f"{given.kind} is a custom class")
    given.ignore("name", "dtype")
    return given.kind.rpartition(".")[2].replace("_", "").lower(), given


def _finished(given: Options) -> None:
    if faults := given.faults():
        raise ConfigError("; ".join(faults))


def _unknown(given: Options) -> ConfigError:
    return ConfigError(f"nothing here computes the same as {given.kind.rpartition('.')[2]}")


def _check_unmasked(output: Output) -> None:
    if output.masked:
        raise ConfigError(f"Keras weighs {output.name} by its mask, which here takes a sample_weight")


def _check_unchanged(output: Output) -> None:
    if output.stripped:
        raise ConfigError(f"it is for the {output.squash} that {output.name} no longer ends in")


def _cost(entry: object, weight: object, output: Output) -> dict[str, Any]:
    name, given = _named(entry)
    _check_unmasked(output)
    given.option("reduction", Literal["sum_over_batch_size", "mean"], None)
    args = {"weight": 1.0 if weight is None else read(weight, float, "its weight")}
    if name in _ERRORS:
        _check_unchanged(output)
        typename = _ERRORS[name]
        args |= {"delta": given.option("delta", NonNegative, 1.0)} if typename == "Huber" else {}
    elif name in _CROSS_ENTROPIES:
        typename = _cross_entropy(given, _CROSS_ENTROPIES[name], output, args)
    else:
        raise _unknown(given)
    _finished(given)
    Cost.from_config({typename: args})  # only to check the arguments
    return {typename: args}


def _cross_entropy(given: Options, squash: str, output: Output, args: dict[str, Any]) -> str:
    """The name of the cost, whose other arguments are added to `args`."""
    from_logits = given.option("from_logits", bool, False)
    if output.squash == squash and not output.stripped:
        raise ConfigError(
            f"a cross-entropy here takes logits, but {output.name} ends in a {squash}. To train the model, import it "
            "without that: nnwrap import --logits, or nn.interchange.from_keras(path, logits=True)."
        )
    if output.squash != squash and (output.squash or not from_logits):
        raise ConfigError(f"it takes probabilities that do not come straight from a {squash}")
    given.require(axis=-1)
    args["label_smoothing"] = given.option("label_smoothing", float, 0.0)
    if squash == "softmax":
        args["ignore_label"] = given.option("ignore_class", int | None, None)
        return "SoftmaxCrossEntropy"
    if None in output.tensor.shape[1:] or 0 in output.tensor.shape:
        raise ConfigError(f"Keras takes the mean over each row of {output.name}, whose size is unknown")
    args["weight"] /= math.prod(output.tensor.shape[1:])  # the cost here sums over a row
    return "SigmoidCrossEntropy"


def _metrics(setting: object, outputs: Sequence[Output], left: list[str]) -> dict[str, list[str]]:
    if len(outputs) == 1 and isinstance(setting, list):
        setting = [setting]
    found: dict[str, list[str]] = {}
    for output, entries in zip(outputs, _by_output(setting, outputs), strict=True):
        for entry in entries if isinstance(entries, list) else [entries] * (entries is not None):
            try:
                if (name := _metric(entry, output)) not in found.setdefault(output.name, []):
                    found[output.name].append(name)
            except Error as error:
                left.append(f"a metric is left out: {error}")
    return found


def _metric(entry: object, output: Output) -> str:
    name, given = _named(entry)
    _check_unmasked(output)
    if name in _ERROR_METRICS:
        _check_unchanged(output)
        _finished(given)
        return _ERROR_METRICS[name]
    if name not in _ACCURACIES or given.kind == "keras.metrics.Accuracy":  # that class compares values as they are
        raise _unknown(given)
    given.require(threshold=0.5)
    _finished(given)
    single = output.tensor.shape[-1:] == (1,) or output.tensor.n_dim == 1
    fits = single == (output.squash == "sigmoid") and ("categorical" if single else "binary") not in name
    if not fits:
        raise ConfigError(f"accuracy on {output.name} is the same here only for one of several classes, or one sigmoid")
    return "Accuracy"


def _optimizer(entry: object) -> dict[str, Any]:
    name, given = _named(entry)
    if name not in _OPTIMIZERS:
        raise _unknown(given)
    typename, renamed = _OPTIMIZERS[name]
    if isinstance(given.config.get("learning_rate"), dict):
        raise ConfigError("its learning rate is a schedule")
    # Keras holds the rate in float32, which has seven digits.
    args = {"learning_rate": float(f"{given.option('learning_rate', NonNegative):.7g}")}
    args |= {own: given.option(theirs, bool | float) for theirs, own in renamed.items()}
    args |= {own: value for theirs, own in _CLIPPING.items() if (value := given.option(theirs, float | None, None))}
    given.require(
        use_ema=False, gradient_accumulation_steps=None, loss_scale_factor=None, amsgrad=False, centered=False
    )
    given.ignore("ema_momentum", "ema_overwrite_frequency")
    if "weight_decay" not in renamed:
        given.require(weight_decay=None)
    _finished(given)
    Optimizer.from_config({typename: args})  # only to check the arguments
    if name in ("adam", "adamw") and args["epsilon"]:
        raise ConfigError(
            f"{typename} here adds epsilon after the bias correction, and Keras's before. The nearest is "
            f"{json.dumps({typename: args})}."
        )
    return {typename: args}
