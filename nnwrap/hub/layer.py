"""The Pretrained layer."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from nnwrap import ops
from nnwrap.core import dtypes, settings
from nnwrap.core.fields import Count, read, where
from nnwrap.errors import ConfigError, FileError, ShapeError, listed
from nnwrap.graph import Tensor, Variable, names
from nnwrap.hub import sentences, structure, weights
from nnwrap.hub.family import Family, family_of
from nnwrap.hub.images import ImageRecipe
from nnwrap.hub.source import Source, about, parsed
from nnwrap.hub.tokenizer import Tokenizer, read_tokenizer_files
from nnwrap.layers import Dense, Identity, Layer, MultiHeadAttention
from nnwrap.layers.blocks import count_layers
from nnwrap.layers.layer import as_mask
from nnwrap.node import ModelNode
from nnwrap.node.record import all_calls
from nnwrap.node.wiring import chain

SENTENCES = "sentence_embedding"


def source_of(args: Mapping[str, Any]) -> Source:
    """The source that a layer's arguments name. A relative folder may lie beside their model file."""
    beside = Path((where(args) or "").rsplit(":", 2)[0]).parent
    return Source(read(args.get("name"), str, "name"), read(args.get("revision"), str | None, "revision"), beside)


def read_files(source: Source, changes: Mapping[str, object] | None) -> dict[str, str]:
    """All the text files that a model needs. Its config takes those changes."""
    if not (files := source.texts("config.json")):
        raise FileError("it has no config.json")
    if changes:
        config = parsed(files, "config.json") | dict(changes)
        kept = {key: value for key, value in config.items() if key not in changes or value is not None}
        files["config.json"] = json.dumps(kept, indent=2)
    takes = family_of(parsed(files, "config.json")).part("takes")
    files |= sentences.read_files(source) if takes == "text" else source.texts("preprocessor_config.json")
    if takes != "images":
        files |= read_tokenizer_files(source) | source.texts("generation_config.json")
    return files


class Pretrained(Layer):
    """A published model with its weights, from a `name` on the Hugging Face Hub or a folder.

    With `head: false` it gives its last hidden states, or those of its encoder. `head` may also name another head, such
    as `classifier`; with `n_labels`, its last layer is new and untrained. `config` changes the publisher's config; None
    removes a key. The hidden states are always named `hidden` in its scope.

    The other arguments are filled in from the publisher's files, so that a saved model needs no download.
    """

    name: str
    head: bool | str = True
    _: KW_ONLY
    n_labels: Count | None = None
    revision: str | None = None
    config: dict[str, Any] | None = None
    files: dict[str, str] | None = None
    layers: list[ModelNode] | None = None
    decoder_layers: list[ModelNode] | None = None
    head_layers: list[ModelNode] | None = None

    def _assign(self, args: Mapping[str, Any]) -> None:
        super()._assign(args)
        self.source = source_of(args)
        self._is_fresh = self.files is None
        if self._is_fresh:
            with about(self.name):
                self._expand()
        self._marks = {key: Identity(scope=key) for key in ("given", "mask", "types", "encoded", "hidden")}

    @cached_property
    def published_config(self) -> dict[str, Any]:
        """The publisher's config.json."""
        return parsed(self.files or {}, "config.json")  # type: ignore[no-any-return]

    @cached_property
    def family(self) -> Family:
        """Its family."""
        return family_of(self.published_config)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options of its config, with their defaults."""
        return self.family.options(self.published_config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The publisher's tokenizer."""
        with about(self.name):
            return Tokenizer(self.files or {}, self.options)

    @cached_property
    def head_name(self) -> str | None:
        """Which head it has."""
        if self.head is True:
            is_pooled = sentences.MODULES in (self.files or {}) and sentences.head_layers(self.files or {})
            return SENTENCES if is_pooled else self.family.published_head(self.published_config)
        if self.head and self.head not in self.family.heads:
            raise ConfigError(f"its head may be true, false or {listed(self.family.heads)}, but not {self.head!r}")
        return self.head or None

    @property
    def has_new_head(self) -> bool:
        """Whether some of its head's weights may not be the publisher's."""
        return self.n_labels is not None or self.head == "question_answering"

    @property
    def labels(self) -> list[str] | None:
        """The publisher's name for each output of its classifier."""
        config = self.published_config
        if self.n_labels or "classifier" not in (self.head_name or ""):
            return None
        if named := read(config.get("id2label"), Mapping | None, "id2label"):
            return [str(named.get(str(i), f"LABEL_{i}")) for i in range(len(named))]
        count = read(config.get("num_classes", config.get("num_labels", 2)), Count, "the number of labels")
        return config.get("label_names") or [f"LABEL_{i}" for i in range(min(count, 10**6))]

    @property
    def prefix(self) -> str:
        """What the publisher's names for its body start with."""
        return f"{prefix}." if (prefix := self.family.part("prefix")) else ""

    def _expand(self) -> None:
        self.files = read_files(self.source, self.config)
        self.revision, family, head = self.source.revision, self.family, self.head_name
        if self.n_labels and "classifier" not in (head or ""):
            raise ConfigError("n_labels is for a classifier. Set `head: classifier` too.")
        filled = structure.settings_of(family, self.options)
        self.layers = read(family.part("layers", **filled), list[ModelNode], "its layers")
        if head == SENTENCES:
            self.head_layers = read(sentences.head_layers(self.files), list[ModelNode], "its pooling")
        elif head:
            self.decoder_layers = read(family.part("decoder", **filled), list[ModelNode] | None, "its decoder")
            # T5's config may say either, whatever its checkpoint holds.
            may_tie = filled.get("tie_word_embeddings") or family.name == "t5"
            is_stored = f"{family.part('heads', head, 'names')['output']}.weight" in self.source.shards
            table = "decoder/tokens/weight" if family.name == "whisper" else "tokens/weight"
            filled["tied"] = {"weight": table} if may_tie and not is_stored else None
            filled["n_labels"] = self.n_labels or len(self.labels or ())
            self.head_layers = read(family.part("heads", head, "layers", **filled), list[ModelNode], "its head")

    def count_layers(self) -> int:
        """1, plus all that it is made of."""
        return 1 + count_layers([*(self.layers or ()), *(self.decoder_layers or ()), *(self.head_layers or ())])

    def _owners(self) -> Iterator[tuple[ModelNode, Variable]]:
        """Each variable of the layers inside, with the one that made it."""
        for call in all_calls((self.build_record.current or self.build_record.calls[0]).children):
            record = call.node.build_record
            made = (x for slot, x in record.slots.items() if slot not in record.given)
            yield from ((call.node, x) for x in made if isinstance(x, Variable))

    def places(self) -> dict[Variable, weights.Place]:
        """Where the publisher keeps each of its variables."""
        family, found = self.family, {}
        body, is_turned = family.table("names"), family.part("matrices") != "in_out"
        head = family.part("heads", self.head_name or "", "names") or {}
        if not self.options.get("tie_word_embeddings", True):  # then a masked language model's bias is not shared
            head.pop("output/bias", None)
        for node, variable in self._owners():
            name = variable.name.removeprefix(f"{self.full_scope}/" if self.full_scope else "")
            is_in_out = isinstance(node, MultiHeadAttention) or (isinstance(node, Dense) and not node.transposed)
            if name.startswith("head/"):
                found[variable] = weights.place_of(name.removeprefix("head/"), variable.n_dim, head, "", is_in_out)
            else:
                found[variable] = weights.place_of(name, variable.n_dim, body, self.prefix, is_in_out and is_turned)
        return found

    def head_variables(self) -> list[Variable]:
        """The variables that its head has made."""
        inside = names.join(self.full_scope, "head/")
        return [variable for variable in self.build_record.variables if variable.name.startswith(inside)]

    def _check_checkpoint(self, places: Mapping[Variable, weights.Place], optional: set[Variable]) -> None:
        """Each variable must be stored in its shape, and no more of the body, which would mean another architecture."""
        shards, used = self.source.shards, set()
        for variable, place in places.items():
            used.add(key := weights.stored_key(self.source, place.key, self.prefix))
            if key is None and variable not in optional:
                hint = ". For a new classifier, give n_labels." * (variable in self.head_variables())
                raise FileError(f"the checkpoint has no {place.key}, which its config and head call for{hint}")
            if key is not None and shards[key][1] != (shape := place.stored_shape(variable.shape)):
                raise FileError(f"{key} has the shape {shards[key][1]}, but its config calls for {shape}")
        parts = {place.key.removeprefix(self.prefix).partition(".")[0] for place in places.values()}
        parts -= {places[variable].key.partition(".")[0] for variable in self.head_variables() if variable in places}
        for key in shards.keys() - used:
            bare = key.removeprefix(self.prefix)
            if bare.partition(".")[0] in parts and not any(fnmatchcase(bare, x) for x in self.family.table("spare")):
                raise FileError(f"the checkpoint has {key}, for which its config has no place")

    def _attach_weights(self) -> None:
        inside = names.join(self.full_scope, "head/")
        new = f"{inside}output/" if self.n_labels else "/"
        places = {v: place for v, place in self.places().items() if not v.name.startswith(new)}
        optional = {variable for variable in places if self.has_new_head and variable.name.startswith(inside)}
        if self._is_fresh:
            with about(self.name):
                self._check_checkpoint(places, optional)
        for variable, place in places.items():
            if variable.dtype in dtypes.FLOATS:
                otherwise = variable.initializer if variable in optional else None
                variable.initializer = weights.published(self.source, place, self.prefix, otherwise)

    def read_from(self, source: Source) -> None:
        """Have the variables that have no value yet read from another copy of its checkpoint."""
        vars(self.source).clear()
        vars(self.source).update(vars(source))

    def _pixels(self, x: Tensor | None, pixel_values: Tensor | None) -> Tensor:
        """Channels last, and normalised as the publisher does."""
        if pixel_values is not None:
            return ops.move_axis(pixel_values, 1, -1)
        if x is None or x.n_dim != 4 or x.dtype not in dtypes.FLOATS:
            raise ShapeError(f"it takes images as floats from 0 to 1, or `pixel_values`; got {x}")
        x = ops.move_axis(x, 1, -1) if settings.get_conv_format() == "NCHW" else x
        recipe = ImageRecipe.of(self.files or {})
        return x * ops.constant(recipe.gain, x.dtype) + ops.constant(recipe.offset, x.dtype)

    def _ids(self, x: Tensor | None, mask: Tensor | None, token_type_ids: Tensor | None) -> Tensor:
        if x is None or x.n_dim != 2 or x.dtype not in dtypes.INTEGERS:
            raise ShapeError(f"it takes token ids of shape (batch, time), got {x}. For a column, give the kind Text.")
        self._marks["types"](ops.zeros_like(x) if token_type_ids is None else token_type_ids)
        real = self._marks["mask"](ops.ones(x.dims, "bool") if mask is None else as_mask(mask, x))
        # A tokenizer that has no padding of its own is padded with an id past its last.
        return ops.where(real | (x < self.options["vocab_size"]), x, 0)

    def build(
        self,
        x: Tensor | None = None,
        mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
    ) -> Tensor:
        """`x` is token ids, images from 0 to 1, or Whisper's (batch, mel bins, frames).

        In place of images it takes `pixel_values`, which are channels first and normalised already.
        """
        takes, outer_format = self.family.part("takes"), settings.get_conv_format()
        if takes != "audio":
            x = self._ids(x, mask, token_type_ids) if takes == "text" else self._pixels(x, pixel_values)
        with settings.using(conv_format="NHWC"):
            y = chain(self.layers or [], self._marks["given"](x))[1]
            if self.decoder_layers:
                if decoder_input_ids is None:
                    raise ConfigError("its decoder needs the input `decoder_input_ids`. `head: false` has no decoder.")
                self._marks["encoded"](y)
                with names.variable_scope("decoder"):
                    y = chain(self.decoder_layers, decoder_input_ids)[1]
            hidden = self._marks["hidden"](ops.move_axis(y, -1, 1) if (y.n_dim, outer_format) == (4, "NCHW") else y)
            with names.variable_scope("head"):
                y = chain(self.head_layers, y)[1] if self.head_layers else hidden
        if not self.build_record.calls:
            self._attach_weights()
        return y  # type: ignore[no-any-return]
