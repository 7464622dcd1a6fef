"""The pooling that sentence-transformers keeps beside a model, as the layers of a head."""

from typing import Any

from nnwrap.hub.family import not_implemented
from nnwrap.hub.source import Files, Source, parsed

MODULES, SETTINGS = "modules.json", "sentence_bert_config.json"
_GENERAL = "config_sentence_transformers.json"
_REAL = "cast(x[1], x[0].dtype)[..., None]"
_POOLS = {  # in the order in which they are joined, each of x = (hidden states, mask)
    "cls": "x[0][:, 0]",
    "max": "reduce_max(where(x[1][..., None], x[0], -1e9), 1)",
    "mean": f"reduce_sum(x[0] * {_REAL}, 1) / maximum(reduce_sum({_REAL}, 1), 1)",
    "mean_sqrt_len_tokens": f"reduce_sum(x[0] * {_REAL}, 1) / sqrt(maximum(reduce_sum({_REAL}, 1), 1))",
    "lasttoken": "x[0][arange(x[0].shape[0]), argmax(where(x[1], arange(x[0].shape[1]), -1), 1)]",
}
_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


def _modules(files: Files) -> list[tuple[str, str]]:
    """The class and the config file of each."""
    modules = [each if isinstance(each, dict) else {} for each in parsed(files, MODULES, list)]
    return [(str(each.get("type")).rpartition(".")[2], f"{each.get('path')}/config.json") for each in modules]


def read_files(source: Source) -> dict[str, str]:
    """The files that describe the pooling, if there is any."""
    if not (files := source.texts(MODULES)):
        return {}
    return files | source.texts(SETTINGS, _GENERAL, *(path for kind, path in _modules(files) if kind == "Pooling"))


def _pooling(config: dict[str, Any]) -> dict[str, Any]:
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    named = config.get("pooling_mode") or [mode for mode in _POOLS if mode in (_FLAGS.get(x, x) for x in flags)]
    modes = [named] if isinstance(named, str) else named
    if not modes or len(modes) < len(flags) or set(modes) - _POOLS.keys():
        raise not_implemented("pooling_mode", flags or named)
    exp = _POOLS[modes[0]] if len(modes) == 1 else f"concat([{', '.join(_POOLS[mode] for mode in modes)}], 1)"
    return {"Anonymous": {"scope": "pooled", "input": ["previous", "mask"], "exp": exp}}


def head_layers(files: Files) -> list[Any]:
    """The layers after the transformer."""
    if prompt := parsed(files, _GENERAL).get("default_prompt_name"):
        raise not_implemented("default_prompt_name", prompt)
    layers = []
    for kind, path in _modules(files)[1:]:
        if kind not in ("Pooling", "Normalize"):
            raise not_implemented("modules", kind)
        layers.append(_pooling(parsed(files, path)) if kind == "Pooling" else {"L2Normalization": {"epsilon": 1e-12}})
    return layers
