"""SummaryWriter: the event files that TensorBoard reads."""

import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.core.fields import Range, read
from nnwrap.errors import ConfigError, suggest
from nnwrap.reporting import graphs, projector, summaries
from nnwrap.reporting.common import numbers, one_line, optional, proto
from nnwrap.storage.contents import FilePath

_Step = Annotated[int, Range(0, below=2**63)]
_TYPES: dict[str, Callable[..., summaries.Values]] = {
    each.__name__: each for each in (summaries.scalar, summaries.histogram, summaries.image, summaries.audio)
}


def _items(dataset: Mapping[str, ArrayLike]) -> list[tuple[str, ArrayLike]]:
    if not isinstance(dataset, Mapping):
        raise ConfigError(f"the dataset must be a dict of values by name, such as {{'loss': 0.3}}; got {dataset!r:.60}")
    return [(one_line(name), value) for name, value in dataset.items()]


class SummaryWriter:
    """Writes for TensorBoard, in a file of its own in `output_dir`. It needs the extra `tensorboard`.

    What a call writes can be read when it returns, and a refused call writes nothing. Threads may share it.
    """

    def __init__(self, output_dir: FilePath) -> None:
        # TensorBoard's EventFileWriter would import TensorFlow, if it is installed, to open the file.
        records = optional("tensorboard.summary.writer.record_writer")
        self.output_dir = Path(output_dir).absolute()
        self.output_dir.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        path = self.output_dir / f"events.out.tfevents.{time.time():.6f}.{os.urandom(4).hex()}"
        self._records = records.RecordWriter(path.open("xb"))
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, self._records.close)
        self._write(0, file_version="brain.Event:2")

    def _write(self, step: int, **fields: object) -> None:
        event = proto("event").Event(wall_time=time.time(), step=read(step, _Step, "global_step"), **fields)
        with self._lock:
            if self._records.closed:
                raise ConfigError("this SummaryWriter is closed. Make another for the same folder.")
            self._records.write(event.SerializeToString())
            self._records.flush()

    def summarize(
        self, summary_type: str, global_step: int, dataset: Mapping[str, ArrayLike], **options: int | str | None
    ) -> None:
        """Write each value of `dataset` under its key. `summary_type` is `scalar`, `histogram`, `image` or `audio`.

        The options are `bins` for histograms, `max_outputs` and `data_format` for images, and `sample_rate`
        (required) and `max_outputs` for audio.
        """
        if not isinstance(summary_type, str) or summary_type not in _TYPES:
            raise ConfigError(f"unknown summary type {summary_type!r}. {suggest(summary_type, _TYPES)}")
        convert = _TYPES[summary_type]
        try:
            inspect.signature(convert).bind("", None, **options)
        except TypeError as error:
            raise ConfigError(f"summarize({summary_type!r}, ...): {error}") from None
        values = [each for tag, value in _items(dataset) for each in convert(tag, value, **options)]
        self._write(global_step, summary={"value": values})

    def summarize_stats(self, global_step: int, dataset: Mapping[str, ArrayLike]) -> None:
        """Write the scalars `<key>/Average`, `<key>/Min` and `<key>/Max` of each array."""
        stats: dict[str, ArrayLike] = {}
        for tag, value in _items(dataset):
            array = numbers(value, repr(tag)).astype("float64")
            with np.errstate(all="ignore"):
                stats |= {f"{tag}/Average": array.mean(), f"{tag}/Min": array.min(), f"{tag}/Max": array.max()}
        self.summarize("scalar", global_step, stats)

    def add_graph(self, graph: object, global_step: int | None = None) -> None:
        """Write the ops of a Network, a model, `session.graph`, or a list of tensors and updates."""
        self._write(global_step or 0, graph_def=graphs.graph_def(graph))

    def add_embedding(self, name: str, vectors: ArrayLike, labels: projector.Labels | None = None) -> None:
        """Write `(N, D)` vectors for the projector. `labels` is a label for each, or a dict of such columns."""
        projector.write_embedding(self.output_dir, name, vectors, labels)

    def restart(self, global_step: int) -> None:
        """Have TensorBoard drop what earlier writers put in this folder from that step on."""
        self._write(global_step, session_log={"status": "START"})

    def close(self) -> None:
        """Close the file. That also happens at the end of a `with` block, or when the writer is dropped."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
