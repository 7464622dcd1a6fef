"""Connectionist temporal classification: a cost for label sequences that are not aligned with their frames."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike

from nnwrap import ops
from nnwrap.core.dtypes import Array
from nnwrap.costs.classification import class_logits
from nnwrap.costs.cost import Cost
from nnwrap.errors import ConfigError, ShapeError
from nnwrap.graph import Size, Tensor
from nnwrap.graph.dims import unify
from nnwrap.node.wiring import make_io_node
from nnwrap.ops.checks import CHECK_INDEX, checked, checked_index
from nnwrap.ops.indexing import PICK

_NEVER = -1e30  # the logarithm of 0. With -inf, the difference of two would be NaN.


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    top = ops.stop_gradient(ops.maximum(a, b))
    return top + ops.log(ops.exp(a - top) + ops.exp(b - top))


def _shifted(x: Tensor, first: float) -> Tensor:
    """Each row moved one place to the right, behind `first`, and so one longer."""
    return ops.pad(x, [(0, 0), (1, 0)], first)


def _log_likelihood(blanks: Tensor, labels: Tensor, repeats: Tensor, n_labels: Tensor) -> Tensor:
    """The logarithm of the summed probability of all alignments, by the forward algorithm.

    `blanks` (batch, frames, 1) and `labels` (batch, frames, length) are the log-probabilities of the blank and of each
    of a row's labels. `repeats` (batch, length) is true where a label equals the one before it.
    """

    # Two sets of paths are followed: `on_label[i]` are in label i, and `on_blank[i]` in the blank before it.
    def written(on_blank: Tensor, on_label: Tensor) -> Tensor:
        """For each i, the paths that have written i labels."""
        return _log_add(on_blank, _shifted(on_label, _NEVER))

    def step(paths: list[Tensor], frame: list[Tensor]) -> tuple[list[Tensor], None]:
        (on_blank, on_label), (blank, label) = paths, frame
        so_far = written(on_blank, on_label)
        entering = ops.where(repeats, on_blank[:, :-1], so_far[:, :-1])  # only a blank can part two equal labels
        return [so_far + blank, _log_add(on_label, entering) + label], None

    nowhere = ops.full(repeats.dims, _NEVER, labels.dtype)
    frames = [x.transpose((1, 0, 2)) for x in (blanks, labels)]
    last, _ = ops.scan(step, [_shifted(nowhere, 0), nowhere], frames)
    return PICK(written(*last), n_labels[:, None])[:, 0]


def _frame_scores(logits: Tensor, classes: Tensor) -> Tensor:
    """For each frame, the log-probabilities of its row's `classes`."""
    classes = ops.broadcast_to(classes[:, None], (*logits.dims[:2], classes.dims[1]))
    return ops.maximum(PICK(ops.log_softmax(logits), classes), _NEVER)


def _masked_frame_scores(logits: Tensor, classes: Tensor, mask: Tensor) -> Tensor:
    """The same, but a frame outside `mask` is surely the first class. Whatever it held, even NaN, reaches nothing."""
    scores = _frame_scores(ops.where(mask[..., None], logits, 0), classes)
    certain = ops.cast(ops.where(ops.arange(classes.dims[1]) > 0, _NEVER, 0), scores.dtype)
    return ops.where(mask[..., None], scores, certain)


def _whole_numbers(x: Tensor, most: Size, what: str) -> Tensor:
    message = f"{what} must be whole numbers from 0 to {{last}}, got {{value}}"
    x = ops.cast(x, "int64") if x.dtype == "bool" else x
    return ops.cast(CHECK_INDEX(x, size=most + 1, ignore=None, message=message, whole=True), "int64")


def _as_mask(lengths: Tensor, rows: Size, length: Size, what: str) -> Tensor:
    """A bool mask (rows, length), from each row's length or from a mask."""
    if not isinstance(lengths, Tensor):
        raise ShapeError(f"`{what}` must be one tensor, got {lengths!r:.60}")
    try:
        unify(lengths.dims, (rows,) if lengths.n_dim == 1 else (rows, length))
    except ShapeError:
        raise ShapeError(
            f"`{what}` must have a number for each row, or be a mask of shape {(rows, length)}; got {lengths.dims}"
        ) from None
    if lengths.n_dim == 1:
        return ops.arange(length) < _whole_numbers(lengths, length, what)[:, None]
    return lengths if lengths.dtype == "bool" else _whole_numbers(lengths, 1, f"as a mask, {what}") > 0


class CTC(Cost, aliases=("CTCLoss",)):
    """Minus the log-probability of each row's labels, summed over their alignments (Graves et al., 2006).

    The prediction is logits `(batch, frames, classes)`, and the target is labels `(batch, length)`, padded at the end
    with `ignore_label` or with `blank`. A negative `blank` counts from the last class.

    `lengths` says which frames are real: each row's number of them, or a mask `(batch, frames)`. Pass it in the
    call, or give the name of the model's input or layer that holds it. `target_lengths`, in the call, stands in
    for the padding of labels.

    A row needs a frame for each label, and one more between equal neighbours. One with fewer is an error, or with
    `skip_impossible` has a loss of 0. The result is the mean over rows; `per_label` first divides each by its length.
    """

    takes_labels = True
    aligned = False
    _: KW_ONLY
    blank: int = 0
    ignore_label: int = -1
    lengths: str | None = None
    skip_impossible: bool = False
    per_label: bool = False

    def named_inputs(self) -> dict[str, str]:
        """`lengths`, if that names a tensor of the model."""
        return {} if self.lengths is None else {"lengths": self.lengths}

    def stand_in_target(self, shape: tuple[int, ...]) -> Array:
        """Rows of padding alone, which any number of frames can give."""
        return np.full((*shape[:1], *(frames // 4 for frames in shape[1:2])), self.ignore_label)

    def _blank_among(self, n_classes: int | None) -> int:
        if n_classes is None or n_classes < 2:
            raise ShapeError(f"CTC needs a known number of classes, the blank and at least one more; got {n_classes}")
        if not -n_classes <= self.blank < n_classes:
            raise ConfigError(f"blank is {self.blank}, but there are only {n_classes} classes. Add an output for it.")
        return self.blank % n_classes

    def _labels(self, target: Tensor, lengths: Tensor | None, n_classes: int) -> tuple[Tensor, Tensor]:
        """The checked labels with blanks as their padding, and the mask of the real ones."""
        blank = self._blank_among(n_classes)
        stated = None if lengths is None else _as_mask(lengths, target.dims[0], target.dims[1], "target_lengths")
        target = target if stated is None else ops.where(stated, target, blank)
        labels = checked_index(target, n_classes, "the label", self.ignore_label)
        real = ops.not_equal(labels, blank) & ops.not_equal(labels, self.ignore_label)
        leading = ops.arange(target.dims[1]) < ops.reduce_sum(real, 1, True)
        message = (
            f"the blank ({blank}) and ignore_label ({self.ignore_label}) may only pad the end of a row of labels. If "
            f"{blank} is one of your classes, give the model one more output, and CTC `blank: -1`."
        )
        labels = checked(labels, ops.equal(real, leading if stated is None else stated & leading), message)
        return ops.where(real, labels, blank), real

    def build(
        self, target: Tensor, prediction: Tensor, lengths: Tensor | None = None, target_lengths: Tensor | None = None
    ) -> Tensor:
        """One loss for each row, in nats."""
        if prediction.n_dim != 3 or target.n_dim != 2:
            raise ShapeError(
                "CTC needs logits (batch, frames, classes) and padded labels (batch, length), got "
                f"{prediction.shape} and {target.shape}"
            )
        logits, (rows, n_frames, _) = class_logits(prediction), prediction.dims
        blank = self._blank_among(prediction.shape[-1])
        labels, real = self._labels(target, target_lengths, prediction.shape[-1])
        if lengths is None and self.lengths is not None:
            lengths = make_io_node(self.lengths)
        classes = _shifted(labels, blank)  # the blank, and then the row's labels
        if lengths is None:
            log_p, n_real = _frame_scores(logits, classes), ops.size(logits, 1)
        else:
            mask = _as_mask(lengths, rows, n_frames, "lengths")
            log_p, n_real = _masked_frame_scores(logits, classes, mask), ops.reduce_sum(mask, 1)
            if lengths.n_dim == 2:  # sure blanks change nothing at the end, but in a gap they would part two labels
                log_p = ops.take_along_axis(log_p, ops.argsort(~mask)[..., None], 1)

        repeats = real & ops.equal(labels, classes[:, :-1])
        n_labels = ops.reduce_sum(real, 1)
        losses = -_log_likelihood(log_p[..., :1], log_p[..., 1:], repeats, n_labels)
        losses = self._settled(losses, n_real - n_labels - ops.reduce_sum(repeats, 1))
        return losses / ops.cast(ops.maximum(n_labels, 1), losses.dtype) if self.per_label else losses

    def _settled(self, losses: Tensor, spare_frames: Tensor) -> Tensor:
        """The losses, with those of rows that have no alignment refused or dropped."""
        if self.skip_impossible:
            return ops.where(losses > -_NEVER / 2, 0, losses)
        message = (
            "a row has {value} frame(s) too few for its labels: CTC needs one for each label, and one more between "
            "equal neighbours. Shorten the frames less, or set skip_impossible."
        )
        losses = checked(losses, spare_frames >= 0, message, -spare_frames)
        return ops.where(losses > -_NEVER / 2, math.inf, losses)  # logits of -inf can rule out all alignments too

    def class_weighted(
        self, losses: Callable[..., Tensor], target: Tensor, prediction: Tensor, table: Tensor
    ) -> Tensor:
        """Refused: a row's loss does not split by class."""
        raise ConfigError("CTC has one loss for a whole row, so it takes no class_weight. Give rows a sample_weight.")

    def decode(self, logits: ArrayLike, lengths: ArrayLike | None = None) -> list[list[int]]:
        """Each row's labels, from an array of logits: each frame's best class, without repeats and then blanks."""
        scores = np.asarray(logits)
        if scores.ndim != 3:
            raise ShapeError(f"expected logits of shape (batch, frames, classes), got {scores.shape}")
        blank, best = self._blank_among(scores.shape[-1]), scores.argmax(-1)
        heard = np.full(len(best), best.shape[1]) if lengths is None else np.asarray(lengths)
        if heard.shape not in (best.shape[:1], best.shape):
            raise ShapeError(f"lengths must have shape {best.shape[:1]} or {best.shape}, got {heard.shape}")
        heard = np.arange(best.shape[1]) < heard[:, None] if heard.ndim == 1 else heard.astype(bool)
        paths = (row[kept] for row, kept in zip(best, heard, strict=True))
        return [path[(path != blank) & (np.diff(path, prepend=blank) != 0)].tolist() for path in paths]
