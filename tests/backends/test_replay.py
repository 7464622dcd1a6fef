"""Runs that repeat. On a GPU, PyTorch replays them as CUDA graphs and `fit` does not wait for them.

Without a GPU, a stand-in for the card that is as strict about addresses and waiting tests the bookkeeping.
"""

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import ops
from nnwrap.graph import nested
from tests.ops.harness import TOLERANCES, built, compare
from tests.ops.table import TABLE
from tests.training.models import NOISY, data


class StandIn:
    def __init__(self, session, captures=True):
        self.session, self.captures, self.device, self.events = session, captures, "cpu", []
        backend = session.backend
        backend.cuda, backend.gpu, backend.eager = self, 0, False  # its tensors stay on the CPU

    def upload(self, fixed, feed):
        fixed.copy_(feed)

    def download(self, tensors):
        self.events.append("start")
        values, copies = [x.clone() for x in tensors], [torch.zeros_like(x) for x in tensors]

        def wait():
            self.events.append("wait")
            for copy, value in zip(copies, values, strict=True):
                copy.copy_(value)

        return wait, copies

    def capture(self, step):
        if not self.captures:
            raise RuntimeError("operation not permitted when stream is capturing")
        saved = [(x, x.clone()) for x in self.session.store.values.values()]
        results = step()
        for x, value in saved:
            x.copy_(value)

        def replay():
            self.events.append("replay")
            for old, new in zip(results, step(), strict=True):
                old.copy_(new)

        return replay, results


def pair(model_file, captures=True):
    net = nn.load(model_file(NOISY), "torch", seed=0, device="cpu")
    return net, nn.load(model_file(NOISY), "numpy", 0), StandIn(net.session, captures)


def follow(net, reference):
    x, y = data(48, 4, 4, 4)
    for i in range(0, 48, 8):
        if i == 32:
            for each in (net, reference):
                each.set_parameters({name: array / 2 for name, array in each.get_parameters().items()})
        rows = x[i : i + 8], y[i : i + 8]
        assert net.train_step(*rows) == pytest.approx(reference.train_step(*rows), abs=1e-5)
        np.testing.assert_allclose(net.predict(rows[0]), reference.predict(rows[0]), atol=1e-5)


def refilled(x, y):
    rows = np.empty_like(x[:8]), np.empty_like(y[:8])
    for start in range(0, len(x) - 7, 8):
        rows[0][:], rows[1][:] = x[start : start + 8], y[start : start + 8]
        yield rows


def fit_alike(net, reference):
    x, y = data(140, 4, 4, 4)
    for given in ((x, y), (lambda: refilled(x, y),)):
        histories = [each.fit(*given, epochs=2, verbose=False) for each in (net, reference)]
        assert histories[0]["loss"] == pytest.approx(histories[1]["loss"], abs=1e-4)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_repeated_steps_follow_new_feeds_and_loaded_values(model_file, backend):
    nets = [nn.load(model_file(NOISY), name, seed=0) for name in (backend, "numpy")]
    follow(*nets)
    fit_alike(*nets)


@pytest.mark.parametrize("captures", [True, False])
def test_so_do_steps_on_a_stand_in_card(model_file, captures):
    (net, reference, card), before = pair(model_file, captures), torch.backends.cudnn.conv.fp32_precision
    follow(net, reference)
    assert card.events.count("replay") == 2 * 5 * captures
    fit_alike(net, reference)
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_fit_starts_each_step_before_it_waits_for_the_last(model_file):
    net, _, card = pair(model_file, captures=False)
    net.fit(refilled(*data(32, 4, 4, 4)), epochs=1, verbose=False)
    assert card.events == ["start", *["start", "wait"] * 3, "wait"]


def test_an_interrupted_fit_counts_the_step_that_was_still_running(model_file):
    def batches():
        yield from refilled(*data(24, 4, 4, 4))
        raise KeyboardInterrupt

    *nets, _ = pair(model_file)
    for net in nets:
        with pytest.raises(KeyboardInterrupt):
            net.fit(batches, verbose=False)
    assert nets[0].position.batch == nets[0].session.step == 3
    assert nets[0].position.sums == pytest.approx(nets[1].position.sums, abs=1e-4)


@pytest.mark.parametrize("stand_in", [True, False])
def test_a_replayed_run_that_fails_a_check_writes_nothing(stand_in):
    x, total = nn.Input((2,)), nn.make_variable("total", (2,), initializer=0)
    session = nn.Session("torch", device="cpu" if stand_in else None)
    if stand_in:
        StandIn(session)
    add = session.function([x], updates=total.assign(total + ops.check(x, x > 0, "not positive")))
    for _ in range(3):
        add([1, 2])
    with pytest.raises(nn.errors.CheckError, match="not positive"):
        add([1, -2])
    add([1, 2])
    assert session.run(total).tolist() == [4, 8]


@pytest.mark.parametrize("group", TABLE)
def test_every_op_gives_the_same_when_its_run_is_repeated(group):
    graphs = [built(case, "float32", order=1) for case in TABLE[group] if case.name != "custom"]
    feeds, outputs = {x: fed[x] for fed, _ in graphs for x in fed}, nested.leaves([groups for _, groups in graphs])
    session = nn.Session("torch", seed=0)
    first, _, third = (session.run(outputs, feeds) for _ in range(3))
    assert session.backend.gpu is None or session.backend.cuda.graphs, "the run could not be captured"
    for tensor, wanted, got in zip(outputs, first, third, strict=True):
        compare(tensor, got, wanted, tensor.dtype, TOLERANCES["float32"][0])


@pytest.mark.parametrize("stand_in", [True, False])
def test_a_result_may_be_computed_in_another_variables_memory(stand_in):
    a, b, c = (nn.make_variable(name, (2, 2), initializer=[[i, 2], [3, 4]]) for i, name in enumerate("abc"))
    session, reference = nn.Session("torch", device="cpu" if stand_in else None), nn.Session("numpy")
    if stand_in:
        StandIn(session)
    updates = [a.assign(b * 2), b.assign(a + 1), c.assign((c - 1).transpose())]
    for _ in range(4):
        np.testing.assert_array_equal(*(each.run([a, b, c], updates=updates) for each in (session, reference)))


def test_a_custom_kernel_in_a_scan_may_wait_for_the_device_and_use_autograd():
    def slope_of_square(x):
        x = x.new_tensor(x.tolist(), requires_grad=True)
        return torch.autograd.grad((x * x).sum(), x)[0]

    x, double = nn.Input((2,)), ops.custom("double", {"torch": slope_of_square})
    run = nn.Session("torch").function([x], ops.scan(lambda y, _: (double(y), None), x, length=3)[0])
    assert [run([i, 1]).tolist() for i in range(3)] == [[0, 8], [8, 8], [16, 8]]
