"""Network: the one object that users hold. It hands each call to a training state, a trainer or a predictor."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike

from nnwrap import interchange, storage
from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, read
from nnwrap.data.encoding import Encoding
from nnwrap.data.splitting import Split
from nnwrap.data.writing import write_table
from nnwrap.errors import ConfigError, located
from nnwrap.generation.generator import Generator
from nnwrap.generation.sampling import Generation
from nnwrap.graph import Variable
from nnwrap.hub import Pretrained, exporting
from nnwrap.hub.processing import published_layers
from nnwrap.hub.tokenizer import Tokenizer
from nnwrap.inspection import tracing, values
from nnwrap.models import Model, numbering, table
from nnwrap.optimizers import Optimizer
from nnwrap.parameters.listing import Patterns
from nnwrap.session import Session, formats
from nnwrap.storage.contents import FilePath
from nnwrap.training import adapters, checkpoint, pickling, reforming, resuming, stand_ins
from nnwrap.training.callbacks import Callback, Logs
from nnwrap.training.confusion import confusion
from nnwrap.training.drafting import Draft, built, for_targets
from nnwrap.training.model_io import ModelIO
from nnwrap.training.options import Train
from nnwrap.training.position import Position
from nnwrap.training.predictor import Predictor
from nnwrap.training.progress import Progress
from nnwrap.training.state import TrainState
from nnwrap.training.table_feed import Encoded, TableFeed
from nnwrap.training.trainer import LASTING, Trainer


class _Placement(TypedDict):
    backend: str
    device: str
    debug: bool


class Network:
    """A built model that can train, evaluate, predict and save itself.

    `options` are the keys of a model file's `train` section: cost, optimizer, metrics, batch_size, epochs and
    so on. `backend`, `seed`, `device` and `debug` are the Session's.
    """

    model: Model
    """The model, which training never changes. Several networks may share one."""
    session: Session
    """The Session that holds its parameters. It can run any tensor of the model."""

    def __init__(
        self,
        model: Model,
        *,
        backend: str | None = None,
        seed: int | None = None,
        device: str | None = None,
        debug: bool = False,
        **options: object,
    ) -> None:
        if not isinstance(model, Model):
            raise ConfigError(
                f"a Network needs one model, such as nn.models.Sequential([...], input); got {model!r:.80}"
            )
        self.model, self.model_io = model, ModelIO(model)
        numbering.renumber(model)
        with model.namespace:
            self.session = Session(backend, seed, device, debug=debug)
        if seed is None:
            self.session.share_seed()
        self.train_state = TrainState(model, self.session)
        values.HELD.update(self.train_state.variables)
        self.tables = TableFeed(self.train_state, self.model_io)
        self.trainer = Trainer(self.train_state, self.model_io, self.tables)
        self.predictor = Predictor(self.train_state, self.model_io, self.tables)
        self.generator = Generator(model, self.session, self.predictor.processor)
        self.configure(**options)

    # Where it stands

    @property
    def seed(self) -> int:
        """The seed of the initial values, the data's order and all random draws."""
        return self.session.seed

    @property
    def rank(self) -> int:
        """This process's number among the workers that train together. Only 0 saves and shows progress."""
        return self.session.process_group.rank if self.session.process_group else 0

    @property
    def step(self) -> int:
        """How many training steps it has taken."""
        return self.session.step

    @property
    def position(self) -> Position:
        """Where training stands: `epoch` counts the finished epochs, and `batch` those of the next one."""
        return self.train_state.position

    @property
    def history(self) -> dict[str, list[float]]:
        """The loss and each metric for every epoch so far, over all calls of `fit`."""
        return self.train_state.history

    @property
    def encoding(self) -> Encoding | None:
        """What it has learned of a table's columns, if its model has a `data` section: `features` and `targets`."""
        return self.train_state.encoding

    @property
    def tokenizer(self) -> Tokenizer:
        """That of its published layer, with `encode`, `decode` and `tokens`."""
        return self._published_layer().tokenizer

    @property
    def labels(self) -> list[str] | None:
        """The name of each class that it tells apart, from its `data` section or its publisher."""
        if self.encoding:
            return getattr(next(iter(self.encoding.targets.values())), "classes", None)
        return self.predictor.processor.layer.labels if self.predictor.processor else None

    def _published_layer(self) -> Pretrained:
        if len(layers := published_layers(self.model)) != 1:
            raise ConfigError(f"this needs a model with one Pretrained layer, and it has {len(layers)}")
        return layers[0]

    def summary(self) -> None:
        """Print the layers, their shapes and their parameter counts."""
        print(table.as_text(self.model, self.get_parameters_to_train()))

    def _repr_html_(self) -> str:
        return table.as_html(self.model, self.get_parameters_to_train())

    # How it trains

    @property
    def options(self) -> Train:
        """Its `train` section. To change that, call `configure`."""
        return self.train_state.options

    @property
    def optimizer(self) -> Optimizer:
        """Its own copy of the optimizer."""
        return self.train_state.optimizer_state.optimizer

    @property
    def learning_rate(self) -> float:
        """The optimizer's rate, before any schedule. Setting it recompiles nothing."""
        return self.train_state.optimizer_state.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.train_state.optimizer_state.learning_rate = value

    def configure(self, **options: object) -> None:
        """Change keys of the `train` section for good. A different optimizer starts afresh."""
        options = for_targets(self.encoding, options) if self.encoding else options
        if "lora" in options:
            checked = self.options.replaced(options)
            if self.options.lora and not checked.lora:
                raise ConfigError("to be rid of an adapter, call merge_lora(), or load the base again")
            self._reform(reforming.with_lora(self.model, checked.lora), checked)
        self.trainer.change_options(options)
        self._forget_functions()

    def _reform(self, forms: reforming.Forms, options: Train) -> None:
        """Become a network of this model with its weights in those forms. The optimizer starts afresh."""
        if forms is self.model.weight_forms:
            return
        old, twin = (
            self.train_state,
            Network(reforming.reformed(self.model, forms), seed=self.seed, **self._placement()),
        )
        twin.session.share_backend(self.session)
        base = reforming.frozen_by(self.model, old.options.lora) if old.options.lora else set()
        twin.train_state.take_over(old, {variable.name for variable in old.frozen - base})
        twin.trainer.configure(options)
        reforming.move_values(self.model, self.session, twin.model, twin.session)
        self.session.close()
        vars(self).update(vars(twin))

    def merge_lora(self) -> None:
        """Add the adapter into its weights, and thaw the base. The model is then as fast as it was without."""
        if self.options.lora is None:
            raise ConfigError("this network has no adapter to merge")
        self._reform(reforming.without_lora(self.model), self.options.replaced({"lora": None}))

    def quantize(
        self, dtype: Literal["int8"] = "int8", weights: Patterns = None, rounds_inputs: bool | None = None
    ) -> None:
        """Hold the matrices of Dense, Embedding and attention layers, or those that `weights` match, as int8.

        With `rounds_inputs`, each row that a matrix multiplies is rounded to 8 bits too, which is faster for batches.
        That is the default unless the model has causal attention. What LoRA trains stays apart, in floats.
        """
        read(dtype, Literal["int8"], "the dtype to quantize to")
        kept = self.get_parameters_to_train() if self.options.lora else []
        forms = reforming.in_int8(self.model, weights, read(rounds_inputs, bool | None, "rounds_inputs"), kept)
        self._reform(forms, self.options)

    def _forget_functions(self) -> None:
        self.predictor.forget_functions()
        self.generator.forget_functions()
        self.session.forget_functions()

    def reset_optimizer(self) -> None:
        """Start the optimizer afresh: its state, its learning rate and its schedule."""
        self.trainer.rebuild(fresh=True)

    def freeze(self, patterns: Patterns = None) -> None:
        """Stop training the variables under some scopes or patterns. Frozen normalization keeps its statistics."""
        self.trainer.freeze(patterns)

    def unfreeze(self, patterns: Patterns = None) -> None:
        """Undo `freeze`. The optimizer starts afresh at its current rate, or its first steps would be too large."""
        self.trainer.unfreeze(patterns)

    def prune(
        self,
        patterns: Patterns,
        fraction: float | None = None,
        count: int | None = None,
        scores: Mapping[str, ArrayLike] | None = None,
    ) -> dict[str, Array]:
        """Zero the weights with the lowest `scores` (by default, magnitudes) and keep them zero. Returns the masks."""
        masks = self.train_state.prune(patterns, fraction, count, scores)
        self.trainer.rebuild()
        return masks

    # Running it

    def train_step(self, x: object, y: object = None, sample_weight: object = None) -> float:
        """Take one step on one batch, and return its loss before the step."""
        return self.trainer.train_step(self.predictor.prepared(x), y, sample_weight)

    def fit(
        self,
        x: object,
        y: object = None,
        *,
        sample_weight: object = None,
        validation_data: object = None,
        callbacks: Sequence[Callback[Self]] = (),
        verbose: bool = True,
        resume: bool = False,
        debug: bool = False,
        **options: object,
    ) -> dict[str, list[float]]:
        """Train for `epochs` more epochs, and return their history. `options` override the `train` section.

        `x` and `y` are arrays, HDF5 datasets, memory maps or dicts of them; or `x` alone yields batches; or with a
        `data` section, `x` is a table: a file, a folder, a frame or a dict of columns.
        `validation_data` is (x, y), (x, y, sample_weight), such an iterable or a table. A new cost, optimizer, metrics,
        class_weight, freeze, precision, log_gradient_norm or lora stays afterwards. With `resume`, it finishes the
        last fit instead, with that fit's options; `epochs` is then that fit's new total. With `debug`, a step that is
        refused for NaN or infinity names the op at fault.
        """
        hooks = [*([Progress()] if verbose else []), *read(callbacks, list[Callback], "callbacks")]  # type: ignore[type-arg]
        hooks = [callback for callback in hooks if not (callback.writes and self.rank)]
        if resume:
            resuming.check_resumable(self.train_state)
        # Checked first, so that a wrong option changes nothing.
        checked = self.options.replaced(for_targets(self.encoding, options) if self.encoding else options)
        if not resume and self.train_state.draft and not self.step:
            self._learn_encoding(self.train_state.draft, self.trainer.split(checked, validation_data))
        if lasting := {key: value for key, value in options.items() if key in LASTING}:
            self.configure(**lasting)
        overrides = {key: value for key, value in options.items() if key not in LASTING}
        x = self.predictor.prepared(x)
        if isinstance(validation_data, tuple) and validation_data:
            validation_data = self.predictor.prepared(validation_data[0]), *validation_data[1:]
        with self._debugging(debug):
            history = self.trainer.fit((x, y, sample_weight), validation_data, overrides, resume, hooks, self)
        self.train_state.draft = None if self.step else self.train_state.draft
        return history

    def _learn_encoding(self, draft: Draft, split: Split) -> None:
        """Learn the encoding again if this fit holds out other rows than `load` expected. Sizes may change with it."""
        if split == draft.split:
            return
        encoding = draft.survey.learned(split)
        model = reforming.reformed_like(built(draft.file, encoding)[0], self.model)
        twin = Network(model, seed=self.seed, **self._placement())
        twin.train_state.encoding, twin.train_state.draft = encoding, replace(draft, split=split)
        twin.trainer.configure(self.options)
        twin.trainer.restore(checkpoint.resized(self.train_state, twin.train_state))
        vars(self).update(vars(twin))

    @contextmanager
    def _debugging(self, debug: bool) -> Iterator[None]:
        if not debug or self.session.store.debug:
            yield
            return
        self._set_debug(True)
        try:
            yield
        finally:
            self._set_debug(False)

    def _set_debug(self, debug: bool) -> None:
        self.session.store.debug = debug
        self.configure()

    def stop(self) -> None:
        """From a callback: end `fit` after this step or epoch."""
        self.train_state.stopping = True

    def evaluate(
        self, x: object, y: object = None, *, sample_weight: object = None, batch_size: int | None = None
    ) -> Logs:
        """The loss and the metrics over all the data, which is given as for `fit`."""
        x = self.predictor.prepared(x)
        return self.trainer.evaluate(x, y, sample_weight, read(batch_size, Count | None, "batch_size"))

    def predict(self, x: object, *, outputs: object = None, batch_size: int | None = None) -> Any:
        """The model's output, or the layers or tensors named in `outputs`, for any number of rows.

        If the batches of an iterable give rows of different shapes, the result is a list of those rows.
        """
        return self.predictor.predict(x, outputs, batch_size)

    def generate(self, prompts: object, *, stream: bool = False, **options: object) -> Any:
        """Go on from a prompt, or from each of a list: a text, a list of chat messages, a sound, or token ids.

        Text gives the new text. Ids give the new ids, with any end token. With `stream`, an iterator gives the pieces
        of one prompt's result as they come. It ends after `max_new_tokens` (by default 256, or what fits), at the
        model's end token, or at one of `stop`, which are ids or texts.

        It takes the likeliest token, unless `temperature`, `top_k` or `top_p` is given; then `seed` decides. With
        `slide`, it may go past the model's last position by forgetting the oldest tokens. `language`, such as "de", and
        `translate` are Whisper's.
        """
        return self.generator.generate(prompts, Generation.from_config(options), read(stream, bool, "stream"))

    def predict_table(
        self, table: object, *, keep: Sequence[str] | str = (), batch_size: int | None = None
    ) -> dict[str, Array]:
        """A column named as each target, in its own words or units, and a probability for each class.

        It has a row for each row of `table`, in order. `keep` names columns to copy, such as an id. The result is a
        dict of arrays, which `pandas.DataFrame` and `polars.DataFrame` take. It needs a `data` section.
        """
        parts = list(self._predictions(table, keep, batch_size))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def write_predictions(
        self, table: object, path: FilePath, *, keep: Sequence[str] | str = (), batch_size: int | None = None
    ) -> None:
        """`predict_table` into a .csv, .tsv, .jsonl, .parquet or .xlsx file, a part at a time."""
        write_table(path, self._predictions(table, keep, batch_size), source=table)

    def _predictions(
        self, table: object, keep: Sequence[str] | str, batch_size: int | None
    ) -> Iterator[dict[str, Array]]:
        run = partial(self.predictor.run, outputs=None, batch_size=batch_size)
        return self.tables.named(table, run, self.trainer.objective.costs, [keep] if isinstance(keep, str) else keep)

    def encode(self, table: object) -> dict[str, Array]:
        """A table, or a published model's texts, images or sounds, as the arrays that the model takes, by name."""
        if (inputs := self.predictor.prepared(table)) is not table:
            return cast(dict[str, Array], inputs)
        return Encoded({name: array for (_, name), array in self.tables.columns(table).items()})

    def confusion_matrix(self, x: object, y: object = None, *, output: str | None = None) -> tuple[Array, list[str]]:
        """How many rows of each true class (down) are taken for each class (across), and the classes' names.

        The data is given as for `evaluate`. Of several outputs, it is for the first that has classes, or for `output`.
        """
        return confusion(self.trainer, self.predictor, self.trainer.data(self.predictor.prepared(x), y), output)

    def trace(self, x: object, *, training: bool = False) -> Any:
        """Run each layer's `build` again on one batch, so that `print` and `breakpoint()` see values there.

        It returns the output as tensors, whose `numpy()` is what `predict` gives. Nothing changes.
        """
        feeds = self.predictor.feeds(self.predictor.prepared(x))
        return tracing.trace(self.model, self.session, feeds, bool(training), self.train_state.frozen)

    # Its values

    def get_parameters_to_serialize(self) -> list[Variable]:
        """Every variable of its model."""
        return list(self.train_state.variables)

    def get_parameters_to_train(self) -> list[Variable]:
        """The parameters that it has not frozen."""
        return self.train_state.trained_variables()

    def get_parameters(self, patterns: Patterns = None) -> dict[str, Array]:
        """Copies of all the model's variables, or of those under some scopes or patterns."""
        return self.session.get_values(self.train_state.select(patterns))

    def set_parameters(self, arrays: Mapping[str, ArrayLike], **options: Any) -> storage.LoadReport:
        """Set all the variables or, if any does not fit, none. To set a part, see `Session.load_dataset`."""
        report = self.session.load_dataset(arrays, variables=self.train_state.variables, **options)
        self.train_state.optimizer_state.restart_averages(report.loaded)
        return report

    def get_state(self) -> dict[str, Array]:
        """Copies of the state that recurrent layers carry between batches."""
        return self.train_state.get_carried()

    def set_state(self, state: Mapping[str, ArrayLike]) -> None:
        """Set all the carried state, from arrays by name as `get_state` gives them."""
        self.train_state.set_carried(state)

    def reset_state(self, rows: ArrayLike | None = None) -> None:
        """Zero the carried state: all of it, or the rows given by index or by a bool mask."""
        self.train_state.reset_carried(rows)

    def averaged(self) -> AbstractContextManager[None]:
        """Inside this `with` block the model uses the moving average that the optimizer's `average_decay` keeps."""
        return self.train_state.averaged()

    # Files

    def snapshot(self, optimizer: bool = True) -> storage.Contents:
        """A copy of all that `save` writes. A Saver takes the network itself, and calls this."""
        return checkpoint.snapshot(self.train_state, optimizer)

    def save(self, path: FilePath, optimizer: bool = True) -> None:
        """Write the model, parameters, optimizer state, step and seed. Without `optimizer`, a lean file."""
        if not self.rank:
            storage.write_file(path, self.snapshot(optimizer))

    def save_adapter(self, path: FilePath) -> None:
        """Write only what LoRA trains, with a checksum of its base."""
        if not self.rank:
            adapters.write(self.train_state, path)

    def load_adapter(self, path: FilePath) -> None:
        """Take the adapter in a file. One that was trained on another base is refused."""
        contents = storage.read_file(path)
        with located(str(path)):
            lora = adapters.lora_of(contents)
            adapters.check_base(self.train_state, contents)
            self.configure(lora=lora)
            self.set_parameters(contents.parameters, only=list(contents.parameters))

    def load_parameters(self, path: FilePath, **options: object) -> storage.LoadReport:
        """`set_parameters` from a file. For transfer learning, pass `only`, `skip`, `rename` or `strict=False`."""
        return checkpoint.load_parameters(self.train_state, path, options)

    def restore(self, path: FilePath, origin: str | None = None) -> None:
        """Take all that a file holds but its model. `origin` is for another tool's file, as in `load_from_file`."""
        with located(str(path)):
            contents = formats.converted(self.model, storage.read_file(path), origin, optimizer=self.optimizer)
            self.trainer.restore(contents)

    def import_torch(self, source: FilePath | Mapping[str, object], **options: Any) -> interchange.ImportReport:
        """Load a PyTorch state dict, from a safetensors file or a dict. See `interchange.from_torch`."""
        arrays, report = interchange.from_torch(self.model, source, **options)
        self.session.set_values({v: arrays[v.name] for v in self.train_state.variables if v.name in arrays})
        self.train_state.optimizer_state.restart_averages(arrays)
        return report

    def export(self, path: FilePath) -> None:
        """Write the model as .onnx, or its parameters as .safetensors."""
        interchange.export(self.model, self.get_parameters(), path)

    def export_pretrained(self, folder: FilePath) -> None:
        """Write its published layer as a new folder that the publisher's library loads, with any adapter merged.

        The parameters of other layers go into other_layers.safetensors there.
        """
        layer = self._published_layer()
        exporting.export(layer, reforming.plain_arrays(self.model, self.session), Path(folder), self.labels)

    # Copies

    def _placement(self) -> _Placement:
        backend = self.session.backend
        return {"backend": backend.name, "device": backend.device, "debug": self.session.store.debug}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A network of the same model, which never changes, with a copy of all the state."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        Network.__init__(twin, self.model, seed=0, **self._placement())
        twin.train_state.encoding, twin.train_state.draft = self.encoding, self.train_state.draft
        twin.trainer.configure(self.options)
        twin.trainer.restore(checkpoint.snapshot(self.train_state, True, described=False))
        twin.train_state.model_json = self.train_state.model_json
        added = {name: value for name, value in vars(self).items() if name not in vars(twin)}  # by a subclass or a user
        vars(twin).update(copy.deepcopy(added, memo))
        return twin

    def __getstate__(self) -> tuple[str, storage.Contents, _Placement]:
        """For pickle: what `save` writes, and where it runs."""
        state = self.train_state
        return pickling.definition(state), checkpoint.snapshot(state, True, described=False), self._placement()

    def __setstate__(self, pickled: tuple[str, storage.Contents, _Placement]) -> None:
        definition, contents, placement = pickled
        with stand_ins.allowed():
            model, options, encoding, model_json = pickling.rebuilt(definition)
            Network.__init__(self, model, seed=0, **placement)
            self.train_state.encoding = encoding
            self.trainer.configure(options)
        self.trainer.restore(contents)
        self.train_state.model_json = model_json
