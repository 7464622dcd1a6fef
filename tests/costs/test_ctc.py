"""CTC against PyTorch and against counting alignments, in a Session and through a Network."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nnwrap as nn
from nnwrap import ops
from nnwrap.cli import main
from nnwrap.costs import CTC
from nnwrap.errors import CheckError, ConfigError
from tests.helpers import close, derivatives, torch_derivatives
from tests.session import sharing


def batch(rng, rows, frames, length, blank=0, classes=4):
    """Logits, labels padded with -1, and the true numbers of both. Few classes make many repeats."""
    labels = rng.choice(np.delete(np.arange(classes), blank), (rows, length))
    n_labels, n_frames = rng.integers(0, length + 1, rows), rng.integers(frames // 2, frames + 1, rows)
    labels[np.arange(length) >= n_labels[:, None]] = -1
    return rng.normal(size=(rows, frames, classes)) * 3, labels, n_frames, n_labels


def by_pytorch(logits, labels, n_frames, n_labels, blank=0):
    """Each row's loss, and the gradient of their sum."""
    x = torch.tensor(logits, requires_grad=True)
    arguments = map(torch.tensor, (labels.clip(0), n_frames, n_labels))
    losses = F.ctc_loss(x.log_softmax(-1).transpose(0, 1), *arguments, blank, "none", zero_infinity=True)
    return [losses.detach(), *torch.autograd.grad(losses.sum(), x)]


def compiled(cost, backend="numpy", dtype="float64", **others):
    labels, logits = nn.Input((None, None), dtype="int64"), nn.Input((None, None, 4), dtype=dtype)
    losses = cost(labels, logits, **others)
    outputs = [losses, ops.gradients(ops.reduce_sum(losses), logits)]
    return nn.Session(backend).function([labels, logits, *others.values()], outputs)


def check_sizes(backend, rng, sizes):
    function = compiled(CTC(True, blank=-1, skip_impossible=True), backend, lengths=nn.Input((None,), dtype="int32"))
    for frames, length in sizes:
        logits, labels, n_frames, n_labels = batch(rng, 6, frames, length, blank=3)
        labels[0], n_labels[0], n_frames[0] = 1, length, length  # impossible, for want of blanks between the repeats
        expected = by_pytorch(logits, labels, n_frames, n_labels, blank=3)
        logits[np.arange(frames) >= n_frames[:, None]] = np.nan
        close(function(labels, logits, n_frames), expected)
        assert expected[0][0] == 0


def test_losses_and_gradients_are_pytorchs(backend, rng):
    check_sizes(backend, rng, [(9, 4)])


@pytest.mark.parametrize("padded", [False, True])
def test_all_numbers_of_frames_and_labels_share_a_program(rng, monkeypatch, padded):
    unshared = sharing.shared(monkeypatch, padded)
    check_sizes("numpy", rng, [(7, 3), (12, 7), (5, 4)])
    assert not unshared


def test_every_way_to_state_the_lengths_gives_one_result(rng):
    logits, labels, n_frames, n_labels = batch(rng, 8, 14, 3)
    expected, real = by_pytorch(logits, labels, n_frames, n_labels), np.arange(14) < n_frames[:, None]
    masked = compiled(CTC(True), lengths=nn.Input((None, None), dtype="bool"))
    close(masked(labels.clip(0), logits, real), expected)  # padded with the blank
    gaps = rng.permuted(real, axis=1)
    scattered = np.full_like(logits, np.inf)
    scattered[gaps] = logits[real]
    losses, gradient = masked(labels, scattered, gaps)
    close([losses, gradient[gaps], gradient[~gaps].any()], [expected[0], expected[1][real], False])
    stated = compiled(CTC(True, per_label=True), lengths=nn.Input((None, None)), target_lengths=nn.Input((None,)))
    close(stated(np.where(labels < 0, 99, labels), logits, real, n_labels)[0], expected[0].numpy() / n_labels.clip(1))


def test_second_derivatives_are_those_of_the_sum_over_all_alignments(rng):
    def counted(logits):
        log_p = logits[0].log_softmax(-1)
        paths = itertools.product(range(3), repeat=5)
        spelled = [p for p in paths if [k for k, _ in itertools.groupby(p) if k] == [1, 1, 2]]
        return -torch.stack([log_p[range(5), path].sum() for path in spelled]).logsumexp(0)

    values, logits = rng.normal(size=(1, 5, 3)), nn.Input((1, 5, 3), dtype="float64")
    found = nn.Session("numpy").run(derivatives(CTC()(np.array([[1, 1, 2]]), logits), [logits]), {logits: values})
    close(found, torch_derivatives(counted, [values]))


def test_a_long_unlikely_row_stays_accurate_in_float32(rng):
    logits, labels = rng.normal(size=(1, 600, 4)) + 20 * np.eye(4)[0], rng.integers(1, 4, (1, 150))
    losses, gradient = compiled(CTC(True), dtype="float32")(labels, logits)
    expected = by_pytorch(logits, labels, np.array([600]), np.array([150]))
    np.testing.assert_allclose(losses, expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, expected[1], atol=2e-3)


def test_no_labels_no_frames_and_masked_classes():
    function, logits = compiled(CTC(True)), np.zeros((1, 3, 4))
    close(function(np.zeros((1, 0), int), logits)[0], np.log([4**3]))
    close(function([[-1]], logits[:, :0])[0], np.zeros(1))
    logits[..., 3] = -np.inf
    losses, gradient = function([[1, 1]], logits)
    assert losses == pytest.approx(3 * np.log(3)) and np.isfinite(gradient).all()
    assert function([[3]], logits)[0] == np.inf


@pytest.mark.parametrize(
    ("labels", "frames", "message"),
    [
        ([1, 1, 2], 3, r"has 1 frame\(s\) too few.*skip_impossible"),
        ([1, 0, 2], 4, "only pad the end"),
        ([-1, 1, 2], 4, "only pad the end"),
        ([1, 4, 2], 4, "the label 4 is outside"),
        ([1, 2, 3], 5, "from 0 to 4, got 5"),
        ([1, 2, 3], 3.5, "whole numbers"),
    ],
)
def test_bad_labels_and_lengths_are_named(labels, frames, message):
    with pytest.raises(CheckError, match=message):
        compiled(CTC(), lengths=nn.Input((None,)))([labels], np.zeros((1, 4, 4)), [frames])


def test_decoding_merges_repeats_and_then_drops_blanks():
    logits = np.eye(3)[[[1, 1, 0, 1, 2, 2], [0, 0, 2, 0, 1, 1]]]
    assert CTC().decode(logits) == [[1, 1, 2], [2, 1]]
    assert CTC(blank=-1).decode(logits, [3, 0]) == [[1, 0], []]
    assert CTC().decode(logits, logits[..., 0] == 0) == [[1, 2], [2, 1]]


MODEL = """
dtype: float64
input: {sound: {shape: [null, null, 4]}, frames: {shape: [null], dtype: int64}}
layers: [Dense: {n_nodes: 4, input: sound}]
train: {cost: {CTC: {lengths: frames}}, optimizer: {Adam: {learning_rate: 0.1}}}
"""


def test_a_network_trains_on_batches_of_any_lengths_and_resumes(model_file, rng, tmp_path):
    made = [batch(rng, 3, 12 + i, 1 + i % 3) for i in range(5)]
    data = [({"sound": x, "frames": n}, y, rng.random(3)) for x, y, n, _ in made]
    path = model_file(MODEL)
    assert not main(["check", str(path)])
    net = nn.load(path, "numpy", seed=0)
    losses = [by_pytorch(net.predict(x), *rest)[0].numpy() for x, *rest in made]
    before = net.evaluate(data)["loss"]
    assert before == pytest.approx(np.mean([each * w for each, (*_, w) in zip(losses, data, strict=True)]))
    net.fit(data, epochs=2, verbose=False)
    net.save(tmp_path / "net.h5")
    loaded = nn.load(tmp_path / "net.h5", "numpy")
    assert loaded.fit(data, verbose=False) == net.fit(data, verbose=False)
    close(loaded.get_parameters(), net.get_parameters(), 0)
    assert net.evaluate(data)["loss"] < before


def test_among_the_layers_it_finds_its_lengths_by_name_too(model_file, rng):
    x, y, n, _ = batch(rng, 3, 12, 2)
    among = MODEL.replace("}}\nlayers", "}, said: {shape: [null, null], dtype: int64}}\nlayers", 1)
    among = among.replace("sound}]", "sound}, CTC: {lengths: frames, input: {target: said}}]").partition("train:")[0]
    usual, inside = (nn.load(model_file(text), "numpy", seed=0) for text in (MODEL, among))
    assert inside.evaluate({"sound": x, "frames": n, "said": y}) == usual.evaluate({"sound": x, "frames": n}, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["Accuracy"]}, "not aligned"),
        ({"class_weight": [1, 2]}, "no class_weight"),
        ({"cost": CTC(lengths="frame")}, "Did you mean 'frames'"),
        ({"cost": {"CTC": {"input": {"lengths": "frames"}}}}, "would be ignored"),
        ({"cost": CTC(blank=4)}, "only 4 classes"),
    ],
)
def test_a_network_refuses_what_ctc_cannot_do(model_file, rng, options, message):
    x, y, n, _ = batch(rng, 3, 12, 2)
    with pytest.raises(ConfigError, match=message):
        nn.load(model_file(MODEL), "numpy", **options).fit({"sound": x, "frames": n}, y, verbose=False)
