"""Giving a table's texts and images the preprocessing of the published layers that take them."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from nnwrap.core.fields import where
from nnwrap.data.features import Feature, Image, Text
from nnwrap.data.naming import identifier
from nnwrap.errors import ConfigError, listed, located
from nnwrap.graph import nested
from nnwrap.hub.family import family_of
from nnwrap.hub.images import ImageRecipe
from nnwrap.hub.layer import read_files, source_of
from nnwrap.hub.source import Files, about, parsed
from nnwrap.hub.tokenizer import Tokenizer

_USUAL_LENGTH = 512  # for a model whose positions have no end, as T5's
ARGUMENTS = ("name", "revision", "config", "input", "input_config")


def _adapted(feature: Feature, files: Files, options: Mapping[str, Any]) -> Feature:
    if isinstance(feature, Image):
        own = ImageRecipe.of(files).feature
        kept = {"size": feature.size, "fit": feature.fit, "resize": feature.resize} if feature.size else {}
        return Image.from_arguments(own.args | kept)
    assert isinstance(feature, Text)
    if feature.vocabulary is not None:
        raise ConfigError("a published model knows only its own tokenizer's ids, so give the text no vocabulary")
    if feature.tokenizer is not None:
        return feature
    tokenizer = Tokenizer(files, options)
    limit = tokenizer.max_length or (feature.max_length if feature.has_own_length else _USUAL_LENGTH)
    max_length = min(limit, feature.max_length if feature.has_own_length else 2**20)
    return Text.from_arguments(feature.args | {"tokenizer": tokenizer.definition, "max_length": max_length})


def adapt_features(features: MutableMapping[str, Feature], layers: Sequence[Mapping[str, Any]]) -> None:
    """`layers` are the ARGUMENTS of each Pretrained layer. It takes the only column of its kind, or one it names."""
    adapted: dict[str, Feature] = {}
    for args in layers:
        with located(where(args)), about(str(args.get("name"))):
            files = read_files(source_of(args), args.get("config"))
            family = family_of(config := parsed(files, "config.json"))
            kind = Image if family.part("takes") == "images" else Text
            columns = [name for name, feature in features.items() if isinstance(feature, kind)]
            wired = nested.leaves([args.get("input"), args.get("input_config")])
            chosen = [name for name in columns if len(columns) == 1 or identifier(name) in wired]
            if columns and not chosen:
                raise ConfigError(f"say which of {listed(map(identifier, columns))} it takes, as its `input`")
            for name in chosen:
                own = _adapted(features[name], files, family.options(config))
                if kind is Text and adapted.setdefault(name, own).args != own.args:
                    raise ConfigError(f"the column {name!r} goes to two models with different tokenizers")
                adapted.setdefault(name, own)
    features.update(adapted)
