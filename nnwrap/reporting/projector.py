"""Embeddings and their labels, in the files that TensorBoard's projector reads."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from nnwrap.errors import ConfigError, FeedError, ShapeError
from nnwrap.reporting.common import finite, numbers, one_line, optional
from nnwrap.storage.atomic import replacing
from nnwrap.storage.locks import lock_file

Labels = ArrayLike | Mapping[str, ArrayLike]  # one for each vector, or such columns by title


def code_labels(codes: ArrayLike) -> dict[str, list[str]]:
    """Label columns for N discrete codes of D axes each: one for each axis, and one for each longer prefix.

    The code (3, 0, 7) has "3", "0" and "7" under `axis 0` to `axis 2`, "3-0" under `axes 0-1`, and "3-0-7"
    under `axes 0-2`.
    """
    array = numbers(codes, "codes")
    if array.ndim != 2:
        raise ShapeError(f"codes must have shape (N, D), got {array.shape}. For one-hot codes, pass codes.argmax(-1).")
    if array.dtype.kind not in "biu" and (finite(array, "codes") % 1).any():
        raise FeedError("codes must be whole numbers")
    rows = [[str(int(value)) for value in row] for row in array.tolist()]
    n_axes = array.shape[1]
    columns = {f"axis {i}": [row[i] for row in rows] for i in range(n_axes)}
    return columns | {f"axes 0-{i}": ["-".join(row[: i + 1]) for row in rows] for i in range(1, n_axes)}


def _cell(value: object) -> str:
    # The format has no quoting. The projector also skips a blank line, which would shift every later label.
    text = one_line(value)
    return text if text.strip() else repr(text)


def _table(labels: Labels, n_rows: int) -> str:
    columns = []
    by_title = labels if isinstance(labels, Mapping) else {"label": labels}
    for title, column in by_title.items():
        cells = np.asarray(column, object)
        if cells.shape != (n_rows,):
            raise ShapeError(
                f"the column {title!r} has shape {cells.shape}, but there are {n_rows} vectors. Give a label for "
                "each, or a dict of such columns."
            )
        columns.append([_cell(cell) for cell in (title, *cells)])
    lines = ["\t".join(row) + "\n" for row in zip(*columns, strict=True)]
    if len(columns) == 1:  # a single column must have no heading
        del lines[0]
    return "".join(lines)


def write_embedding(folder: Path, name: str, vectors: ArrayLike, labels: Labels | None) -> None:
    """Add `vectors`, of shape `(N, D)`, to a folder's projector, in place of any embedding of the same name."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"an embedding's name must be text, got {name!r:.60}")
    array = finite(vectors, f"the embedding {name!r}")
    name = one_line(name)
    if array.ndim != 2 or array.shape[1] < 2:
        raise ShapeError(f"the embedding {name!r} must have shape (N, D), with D at least 2; got {array.shape}")
    table = "" if labels is None else _table(labels, len(array))
    stem = f"embeddings/{hashlib.sha256(name.encode()).hexdigest()[:16]}"  # so that a name is never a path
    entry = {"tensor_name": name, "tensor_shape": array.shape, "tensor_path": f"{stem}.tsv"}
    text_format = optional("google.protobuf.text_format")
    config = optional("tensorboard.plugins.projector.projector_config_pb2").ProjectorConfig()
    with replacing(folder / f"{stem}.tsv") as file:
        np.savetxt(file, array, "%.9g", "\t")
    if table:
        entry["metadata_path"] = f"{stem}.labels.tsv"
        with replacing(folder / f"{stem}.labels.tsv") as file:
            file.write(table.encode())
    index = folder / "projector_config.pbtxt"
    with lock_file(folder / ".projector.lock", wait=True):  # another writer may be adding its own entry
        try:
            if index.exists():
                text_format.Parse(index.read_bytes(), config)
        except text_format.ParseError as error:
            raise ConfigError(f"{index} is damaged ({error}). Remove it, or write to another folder.") from None
        others = [each for each in config.embeddings if each.tensor_name != name]
        del config.embeddings[:]
        config.embeddings.extend(others)
        config.embeddings.add(**entry)
        with replacing(index) as file:
            file.write(text_format.MessageToBytes(config))
