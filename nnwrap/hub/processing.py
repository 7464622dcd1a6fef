"""A published model on its own: inputs under the publisher's names, and how texts, images and sounds become them."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import FeedError
from nnwrap.graph import Input
from nnwrap.hub.audio import AudioRecipe
from nnwrap.hub.images import ImageRecipe
from nnwrap.hub.layer import Pretrained
from nnwrap.hub.source import parsed
from nnwrap.layers import Rescale
from nnwrap.models import Graph, Model
from nnwrap.node.record import all_calls
from nnwrap.storage.threads import parallel_map

_MAIN_INPUTS = {"text": "input_ids", "images": "pixel_values", "audio": "input_features"}
_MOST_CHANNELS = 8
_BATCH_TOKENS, _BATCH_ROWS = 2048, 32  # of texts, and of images or sounds


def whole_model(layer: Pretrained) -> Graph:
    """The layer as a model."""
    options, takes = layer.options, layer.family.part("takes")
    inputs: dict[str, Any] = {}  # by the layer's names for them
    if takes == "text":
        inputs["x"] = ids = Input((None, None), "input_ids", "int64")
        inputs["mask"] = Input(ids.dims, "attention_mask", "int64", default=1)
        if "type_vocab_size" in options and layer.family.name != "distilbert":
            inputs["token_type_ids"] = Input(ids.dims, "token_type_ids", "int64", default=0)
    elif takes == "audio":
        inputs["x"] = Input((None, options["num_mel_bins"], 2 * options["max_source_positions"]), "input_features")
    else:
        inputs["pixel_values"] = Input((None, options["num_channels"], None, None), "pixel_values")
    if layer.decoder_layers:
        inputs["decoder_input_ids"] = Input((inputs["x"].dims[0], None), "decoder_input_ids", "int64")
    y = layer(**inputs)
    y = Rescale(dtype="float32")(y) if "16" in y.dtype else y  # which NumPy can save
    return Graph({x.name: x for x in inputs.values()}, y)


def published_layers(model: Model) -> list[Pretrained]:
    """The Pretrained layers of a model, inside its blocks too."""
    return list(dict.fromkeys(call.node for call in all_calls(model.calls) if isinstance(call.node, Pretrained)))


def padded(rows: Sequence[Sequence[int]], fill: int) -> Array:
    """Rows of any lengths as one array."""
    array = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


class Processor:
    """Turns what people have into the inputs of a model that is one published layer."""

    def __init__(self, layer: Pretrained, input_names: Sequence[str]) -> None:
        self.layer, self.input_names, self.kind = layer, input_names, layer.family.part("takes")

    @classmethod
    def of(cls, model: Model, input_names: Sequence[str]) -> "Processor | None":
        """A model's processor, if it has one published layer, and an input under the publisher's name."""
        layers = published_layers(model)
        is_whole = len(layers) == 1 and _MAIN_INPUTS[layers[0].family.part("takes")] in input_names
        return cls(layers[0], input_names) if is_whole else None

    @cached_property
    def audio(self) -> AudioRecipe:
        """How it hears."""
        options, settings = self.layer.options, parsed(self.layer.files or {}, "preprocessor_config.json")
        return AudioRecipe(settings, options["num_mel_bins"], 2 * options["max_source_positions"])

    @cached_property
    def _images(self) -> ImageRecipe:
        return ImageRecipe.of(self.layer.files or {})

    def is_one(self, x: Any) -> bool:
        """Whether it is a single text, image or sound."""
        if isinstance(x, str) or self.kind == "text":
            return isinstance(x, str)
        if isinstance(x, np.ndarray):
            return (
                x.ndim == 1 and x.dtype.kind in "fiu" if self.kind == "audio" else x.ndim == 3 and x.dtype == np.uint8
            )
        return isinstance(x, os.PathLike) or hasattr(x, "getexif")

    def _check_whole(self, x: Any) -> None:
        if isinstance(x, list | tuple) and not x:
            raise FeedError("the data has no rows")
        if self.kind == "text" and isinstance(x, tuple) and len(x) == 2 and all(isinstance(text, str) for text in x):
            raise FeedError("two texts in a tuple may be a pair or two rows. Write [(a, b)] or [a, b].")
        if hasattr(x, "columns") and any(isinstance(cell, str) for cell in np.ravel(x[:1])):
            raise FeedError("give one column of the frame, or for pairs of texts list(zip(first, second))")
        if self.kind == "audio" and isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[1] <= _MOST_CHANNELS:
            raise FeedError(f"a sound of shape {x.shape} has several channels. Pass x.mean(1), or the file.")

    def gathered(self, x: Any) -> Any:
        """An iterator of texts, images or sounds, or of lists of them, as one list. Anything else stays."""
        if not isinstance(x, Iterator) or not (first := list(islice(x, 1))):
            return x
        if isinstance(first[0], list) and first[0] and self.is_one(first[0][0]):
            return [item for batch in chain(first, x) for item in batch]
        is_pair = isinstance(first[0], tuple) and all(isinstance(text, str) for text in first[0])
        return [*first, *x] if is_pair or self.is_one(first[0]) else chain(first, x)

    def items(self, x: Any) -> list[Any] | None:
        """The texts, images or sounds in `x`, or None if it is the model's own arrays."""
        if self.is_one(x):
            return [x]
        self._check_whole(x)
        is_series = hasattr(x, "to_list") or (isinstance(x, np.ndarray) and x.dtype.kind in "OUT")
        is_stack = isinstance(x, np.ndarray) and x.ndim > 1 and len(x) and self.is_one(x[0])
        if not (isinstance(x, list | tuple) or is_series or is_stack):
            return None
        items = x.tolist() if is_series and isinstance(x, np.ndarray) else list(x)
        is_pair = self.kind == "text" and items and isinstance(items[0], list | tuple) and len(items[0]) == 2
        if is_pair and isinstance(items[0][0], str):
            return [tuple(item) if isinstance(item, list) else item for item in items]
        if not any(map(self.is_one, items)):
            return None
        for row in (row for row, item in enumerate(items) if not self.is_one(item)):
            raise FeedError(f"row {row} is {items[row]!r:.40}, where the others are {self.kind}")
        return items

    def _tokenized(self, texts: Sequence[Any]) -> list[Any]:
        tokenizer = self.layer.tokenizer
        for row, each in enumerate(encoded := tokenizer.encoded(texts)):
            if not 0 < len(each.ids) <= (tokenizer.max_length or np.inf):
                raise FeedError(
                    f"text {row} has {len(each.ids)} tokens, and the model takes from 1 to {tokenizer.max_length}"
                )
        return encoded

    def _text_inputs(self, encoded: Sequence[Any]) -> dict[str, Array]:
        ids = [each.ids for each in encoded]
        padding = self.layer.options.get("pad_token_id", self.layer.published_config.get("pad_token_id")) or 0
        inputs = {"input_ids": padded(ids, max(padding, 0)), "attention_mask": padded([[1] * len(x) for x in ids], 0)}
        if self.layer.options.get("type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded([each.type_ids for each in encoded], 0)
        return {name: array for name, array in inputs.items() if name in self.input_names}

    def inputs(self, items: Sequence[Any]) -> dict[str, Array]:
        """The model's inputs for all those items."""
        if self.kind == "text":
            return self._text_inputs(self._tokenized(items))
        if self.kind == "audio":
            return {"input_features": np.stack([self.audio.features(self.audio.samples(item)) for item in items])}
        recipe = self._images
        pixels = np.stack(parallel_map(recipe.feature.pixels, list(items), 16)).astype(np.float32)
        pixels = pixels * (recipe.gain / 255).astype(np.float32) + recipe.offset.astype(np.float32)
        return {"pixel_values": pixels.transpose(0, 3, 1, 2)}

    def batches(self, items: Sequence[Any]) -> Iterator[tuple[Sequence[int], dict[str, Array]]]:
        """Some items' places, and their inputs. Texts of like length go together, so that little is padding."""
        if self.kind != "text":
            for start in range(0, len(items), _BATCH_ROWS):
                yield range(len(items))[start : start + _BATCH_ROWS], self.inputs(items[start : start + _BATCH_ROWS])
            return
        encoded = self._tokenized(items)
        lengths = [len(each.ids) for each in encoded]
        order, start = sorted(range(len(items)), key=lengths.__getitem__, reverse=True), 0
        while start < len(order):
            rows = order[start : (start := start + min(max(_BATCH_TOKENS // lengths[order[start]], 1), _BATCH_ROWS))]
            yield rows, self._text_inputs([encoded[row] for row in rows])
