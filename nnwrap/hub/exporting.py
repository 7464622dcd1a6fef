"""Writing a model's published layer back as a folder in its publisher's names and layouts."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import optional
from nnwrap.errors import ConfigError
from nnwrap.hub import sentences
from nnwrap.hub.family import model_type_of
from nnwrap.hub.layer import SENTENCES, Pretrained
from nnwrap.hub.source import Files, parsed
from nnwrap.hub.weights import Place
from nnwrap.interchange.safetensors_files import check_inside

OTHERS = "other_layers.safetensors"


def _config(layer: Pretrained, labels: Sequence[str] | None, dtype: str) -> str:
    config, head = dict(layer.published_config), None if layer.head_name == SENTENCES else layer.head_name
    if layer.n_labels:
        labels = labels if labels and len(labels) == layer.n_labels else [f"LABEL_{i}" for i in range(layer.n_labels)]
    if (model_type := model_type_of(config)) == "timm":
        if layer.n_labels or not head:
            config |= {"num_classes": layer.n_labels or 0, "label_names": labels if head else None}
        return json.dumps(config, indent=2)
    config = {key: value for key, value in config.items() if key not in ("torch_dtype", "_name_or_path")}
    config |= {"architectures": [layer.family.class_name(model_type, head)], "dtype": dtype}
    if layer.n_labels and labels:
        config = {key: value for key, value in config.items() if key not in ("num_labels", "problem_type")}
        config |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    return json.dumps(config, indent=2)


def _with_padding(layer: Pretrained, files: Files) -> dict[str, str]:
    """A decoder finds each text's end by its padding token, so one that has none pads with its end token."""
    config, settings = parsed(files, "config.json"), parsed(files, "tokenizer_config.json")
    end = config.get("eos_token_id")
    if config.get("pad_token_id") is not None or not isinstance(end, int) or "tokenizer.json" not in files:
        return {}
    words = {token["id"]: token["content"] for token in layer.tokenizer.definition.get("added_tokens") or ()}
    return {
        "config.json": json.dumps(config | {"pad_token_id": end}, indent=2),
        "tokenizer_config.json": json.dumps(settings | {"pad_token": words.get(end)}, indent=2),
    }


def export(layer: Pretrained, arrays: Mapping[str, Array], folder: Path, labels: Sequence[str] | None) -> None:
    """Write a new folder, whole or not at all. The arrays of other layers go into a file of their own, as they are."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists and is not empty. Choose a new folder.")
    rest, pieces = dict(arrays), dict[str, list[tuple[Place, Array]]]()
    prefix = layer.prefix if layer.head_name in (None, SENTENCES) else ""  # which a bare model does without
    for variable, place in sorted(layer.places().items(), key=lambda item: item[1].piece):
        pieces.setdefault(place.key.removeprefix(prefix), []).append((place, rest.pop(variable.name)))
    stored = {key: own[0][0].stored([array for _, array in own]) for key, own in pieces.items()}
    files = dict(layer.files or {}) | {"config.json": _config(layer, labels, next(iter(stored.values())).dtype.name)}
    if layer.head_name == "classifier" and "lm" in layer.family.heads:
        files |= _with_padding(layer, files)
    if layer.head_name != SENTENCES:
        files.pop(sentences.MODULES, None)
    save = optional("safetensors.numpy", "pretrained").save_file
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute().parent) as temporary:
        (draft := Path(temporary, "model")).mkdir()
        for name, text in files.items():
            check_inside(name)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, "utf-8")
        save(stored, draft / "model.safetensors", {"format": "pt"})
        if rest:
            save(rest, draft / OTHERS, {"layout": "nnwrap"})
        os.replace(draft, folder)
