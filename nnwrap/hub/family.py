"""A family of published models: its YAML file, filled from a publisher's config.

A file gives the config's `options` with their defaults, those that are `fixed` at one value, and those that are
`unused` since they change no result. Then come its `layers`, any `decoder`, and its `heads`, each with the publisher's
`names` for their scopes, and the `spare` arrays that a checkpoint may also hold. One that is `like` another gives only
what differs. What takes arithmetic or a loop is in `structure.py`.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, get_args

from nnwrap.core.fields import read, shown
from nnwrap.errors import ConfigError, listed, suggest
from nnwrap.layers.activations import ActivationName
from nnwrap.models.reader import ModelFile

_FOLDER = Path(__file__).with_name("families")
# What any config may hold about its origin, its tokens, its labels, or another library's way to run or sample it.
_UNUSED = (
    *(
        "_*",
        "*_version",
        "architectures",
        "model_type",
        "auto_map",
        "dtype",
        "torch_dtype",
        "use_bfloat16",
        "*.js_config",
    ),
    *("*_token_id", "*_token_ids", "tokenizer_class", "id2label", "label2id", "num_labels", "problem_type", "prefix"),
    *("finetuning_task", "task_specific_params", "initializer_range", "gradient_checkpointing", "use_cache"),
    *("output_*", "return_dict*", "torchscript", "chunk_size_feed_forward", "is_encoder_decoder", "unsloth_*"),
    *("attn_implementation", "tf_legacy_loss", "do_sample", "temperature", "top_[kp]", "typical_p", "*_penalty"),
    *("m??_length", "num_beam*", "num_return_sequences", "early_stopping", "*no_repeat_ngram_size", "bad_words_ids"),
    *("*suppress_tokens", "forced_decoder_ids", "remove_invalid_values", "tie_word_embeddings"),
)
_OFF = ("is_decoder", "add_cross_attention", "tie_encoder_decoder", "pruned_heads")  # harmless unless they are set
_MAY_BE_PAIRS = ("image_size", "patch_size")
_ACTIVATIONS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh") | {"gelu_python": "gelu"}


def activation(name: object, option: str) -> str:
    """nnwrap's name for a publisher's activation."""
    if (own := _ACTIVATIONS.get(str(name), str(name))) not in get_args(ActivationName):
        raise not_implemented(option, name)
    return own


def not_implemented(option: str, value: object) -> ConfigError:
    """The error for an option of a config."""
    return ConfigError(
        f"its config has {option}: {shown(value)}, which nnwrap does not implement. If that changes no result, pass "
        f"config={{{option.partition('.')[0]!r}: None}} to leave it out."
    )


class Family:
    """One family's file, and any that it is `like`."""

    def __init__(self, name: str) -> None:
        self.name, self._file = name, ModelFile(_FOLDER / f"{name}.yaml", {})
        self.parent = _family(like) if (like := self._file.part("like")) else None

    def part(self, *keys: str, **settings: object) -> Any:
        """What stands under those keys, with its placeholders filled from `settings`."""
        own = self._file.part(*keys, settings=settings)
        return self.parent.part(*keys, **settings) if own is None and self.parent else own

    def table(self, *keys: str) -> dict[str, Any]:
        """A mapping together with that of the parent. A list's items become keys."""
        own = self._file.part(*keys) or {}
        return (self.parent.table(*keys) if self.parent else {}) | (
            own if isinstance(own, dict) else dict.fromkeys(own)
        )

    @property
    def heads(self) -> list[str]:
        """The names of its heads."""
        return self.parent.heads if self.parent else self._file.keys("heads")

    def options(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Each option's value, from a config. Anything else in that which could change a result is refused."""
        options, fixed, spellings = self.table("options"), self.table("fixed"), self.table("spellings")
        unused = [*_UNUSED, *self.table("unused")]
        for key, value in config.items():
            if (name := spellings.get(key, key)) in options:
                kind = type(options[name])
                is_plain = value is not None and kind in (int, float, bool, str) and name not in _MAY_BE_PAIRS
                options[name] = read(value, kind, f"its config's {key}") if is_plain else value
            elif value is None or (key in _OFF and not value):
                continue
            elif value != fixed[key] if key in fixed else not any(fnmatchcase(key, each) for each in unused):
                raise not_implemented(key, value)
        for key in options.keys() & {"hidden_act", "activation_function"}:
            options[key] = activation(options[key], key)
        return options

    def published_head(self, config: Mapping[str, Any]) -> str | None:
        """The head of the class that a config names. Without one, None."""
        if self.name == "timm_resnet":
            return "classifier" if config.get("num_classes", 1000) else None
        name = next(iter(read(config.get("architectures"), list[str] | None, "architectures") or ()), "Model")
        for head in self.heads:
            if name.endswith(tuple(self.part("heads", head, "classes"))):
                return head
        if not name.endswith("Model") or name.endswith("HeadsModel"):
            raise ConfigError(
                f"the head of {name} is not implemented. Set `head` to false, or to {listed(self.heads)}."
            )
        return None

    def class_name(self, model_type: str, head: str | None) -> str:
        """The publisher's name for the model with that head."""
        ending = self.part("heads", head, "classes")[0] if head else self.part("bare") or "Model"
        return f"{self.table('model_types')[model_type]}{ending}"


_family = cache(Family)


def model_type_of(config: Mapping[str, Any]) -> str:
    """The kind of model that a config names. timm's name only an architecture."""
    return "timm" if "architecture" in config else str(config.get("model_type"))


def family_of(config: Mapping[str, Any]) -> Family:
    """The family of a publisher's config."""
    model_type, paths = model_type_of(config), sorted(_FOLDER.glob("*.yaml"))
    known: list[str] = []
    for path in sorted(paths, key=lambda path: path.stem != model_type):
        known += (own := _family(path.stem).part("model_types"))
        if model_type in own:
            return _family(path.stem)
    raise ConfigError(f"nnwrap has no family for the model_type {model_type!r}. {suggest(model_type, known)}")
