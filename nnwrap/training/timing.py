"""Timing a network on made-up data, to choose a backend."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from nnwrap.core import dtypes
from nnwrap.core.dtypes import Array
from nnwrap.graph import Tensor
from nnwrap.training.network import Network


def _made_up(x: Tensor, rows: int, length: int) -> Array:
    shape = [size or (length if axis else rows) for axis, size in enumerate(x.shape)]
    values = np.random.default_rng(0).random(shape)
    return (values if x.dtype in dtypes.FLOATS else values > 0.2).astype(dtypes.to_numpy(x.dtype))


def made_up_batch(net: Network, rows: int, length: int) -> Any:
    """An `x` for the network. `length` is the size of any unknown axis but the batch's."""
    x = {name: _made_up(each, rows, length) for name, each in net.model_io.inputs.items()}
    return x.get("", x)


def _timed(call: Callable[[], Any], seconds: float) -> tuple[float, float]:
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def time_network(net: Network, rows: int, length: int, seconds: float) -> dict[str, float]:
    """Seconds for the first call and for later ones, of predict and, if there is a cost, of train_step.

    It trains the network. `length` is the size of any unknown axis but the batch's.
    """
    x = made_up_batch(net, rows, length)
    times = dict(zip(("first_predict", "predict"), _timed(lambda: net.predict(x), seconds), strict=True))
    if net.session.backend.trains and (net.trainer.objective.costs or net.model.get_losses()):
        outputs = dict(
            zip(net.model_io.outputs, net.predict(x, outputs=list(net.model_io.outputs.values())), strict=True)
        )
        y, weights = net.trainer.objective.usual_targets({name: array.shape for name, array in outputs.items()})
        train = _timed(lambda: net.train_step(x, y.get("", y or None), weights.get("", weights or None)), seconds)
        times |= dict(zip(("first_train_step", "train_step"), train, strict=True))
    return times
