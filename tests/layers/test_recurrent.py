"""RNN, GRU and LSTM against torch.nn on the same weights, and the state that they carry."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nnwrap as nn
from nnwrap import ops
from nnwrap.graph import nested
from tests.helpers import close

KINDS = ["RNN", "GRU", "LSTM"]


@pytest.fixture(autouse=True)
def float64(fresh_names_and_settings):
    nn.set_dtype("float64")


def weights_of(native, scope, read=lambda parameter: parameter.detach()):
    """A torch.nn module's parameters, or what `read` makes of them, under our names."""
    found = {}
    for suffix, prefix in [("", ""), ("_reverse", "backward/")][: 1 + native.bidirectional]:
        w, u, b, c = (
            read(getattr(native, f"{p}_l0{suffix}")) for p in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        own = {"weight": w.T, "recurrent_weight": u.T, "bias": b}
        own |= {"recurrent_bias": c} if isinstance(native, torch.nn.GRU) else {}
        found |= {f"{scope}/{prefix}{name}": x.numpy() for name, x in own.items()}
    return found


def native_layer(kind, both=False):
    torch.manual_seed(0)
    native = getattr(torch.nn, kind)(3, 4, batch_first=True, bidirectional=both, dtype=torch.float64)
    for name, parameter in native.named_parameters():
        if name.startswith("bias_hh") and kind != "GRU":  # a second bias there only adds to the first
            parameter.data.zero_()
    return native


@pytest.mark.parametrize("kind", KINDS)
def test_both_directions_with_a_mask_and_an_initial_state(backend, rng, kind):
    native, lengths, n = native_layer(kind, both=True), np.array([5, 2, 4]), 1 + (kind == "LSTM")
    data, starts, held = rng.normal(size=(3, 5, 3)), rng.normal(size=(2, n, 3, 4)), np.arange(5) < lengths[:, None]
    leaves = [torch.tensor(data, requires_grad=True), torch.tensor(starts, requires_grad=True)]
    packed = pack_padded_sequence(leaves[0], lengths, True, enforce_sorted=False)
    sequence, last = native(packed, tuple(leaves[1].unbind(1)) if n == 2 else leaves[1][:, 0])
    sequence, last = pad_packed_sequence(sequence, True)[0], [s[i] for i in (0, 1) for s in nested.leaves(last)]
    sum(each.sin().sum() for each in [sequence, *last]).backward()

    x, mask, start = nn.Input((None, None, 3)), nn.Input((None, None), dtype="bool"), nn.Input((2, n, None, 4))
    layer = nn.fetch_layer(kind)(4, return_sequences=True, return_state=True, direction="both")
    y = layer(x, mask, [list(each) for each in start])
    loss = sum(ops.reduce_sum(ops.sin(each)) for each in nested.leaves(y))
    gradients = ops.gradients(loss, [x, start, {v.name: v for v in layer.get_parameters_to_train()}])
    session = nn.Session(backend)
    session.load_dataset(weights_of(native, kind))
    found = session.run([y, gradients], {x: np.where(held[..., None], data, np.nan), mask: held, start: starts})
    expected = [leaves[0].grad, leaves[1].grad, weights_of(native, kind, lambda parameter: parameter.grad)]
    close(found, [{"output": sequence, "state": last}, expected])


@pytest.mark.parametrize("kind", KINDS)
def test_one_direction_last_outputs_and_gaps_in_the_mask(rng, kind):
    native, data, x = native_layer(kind), rng.normal(size=(2, 5, 3)), nn.Input((None, None, 3))
    make, session, gaps = nn.fetch_layer(kind), nn.Session("numpy"), ops.constant([[0, 1, 0, 1, 1]] * 2)
    outputs = [
        make(4, scope="a")(x),
        make(4, scope="b", direction="backward", return_sequences=True)(x),
        make(4, scope="c", direction="backward")(x),
        make(4, scope="d")(x, gaps),
    ]
    session.load_dataset({name: w for scope in "abcd" for name, w in weights_of(native, scope).items()})
    forward, backward, kept = (native(torch.tensor(data[:, i]))[0] for i in (range(5), range(4, -1, -1), [1, 3, 4]))
    close(session.run(outputs, {x: data}), [forward[:, -1], backward.flip(1), backward[:, -1], kept[:, -1]])
    close(session.run(outputs[0], {x: data[:, :0]}), np.zeros((2, 4)))


def test_padded_ids_are_a_mask_in_yaml(model_file):
    text = """
input: {ids: {shape: [null, null], dtype: int64}}
layers:
  - Embedding: {n_tokens: 5, size: 3, scope: words, input: ids}
  - GRU: {n_nodes: 2, direction: both, input: {x: words, mask: ids}}
"""
    net = nn.load(model_file(text), backend="numpy")
    close(net.predict(np.array([[3, 1, 0, 0]])), net.predict(np.array([[3, 1]])))


MODEL = """
input: {shape: [null, null, 3]}
layers:
  - LSTM: {n_nodes: 4, return_sequences: true, carry_rows: 2}
train: {cost: MeanSquaredError, optimizer: {Adam: {learning_rate: 0.01}}, batch_size: 2}
"""


def test_state_is_carried_exported_imported_and_reset_by_row(backend, rng, model_file):
    net, native, data = nn.load(model_file(MODEL), backend=backend), native_layer("LSTM"), rng.normal(size=(2, 6, 3))
    net.set_parameters(weights_of(native, "LSTM") | net.get_state())
    whole, fresh = (native(torch.tensor(each))[0] for each in (data, data[:, 3:]))
    close(net.predict(data[:, :3]), whole[:, :3])
    halfway = net.get_state()
    close(halfway["LSTM/hidden"], whole[:, 2])
    close(net.predict(data[:, 3:]), whole[:, 3:])
    for rows in ([1], np.array([False, True])):
        net.set_state(halfway)
        net.reset_state(rows)
        close(net.predict(data[:, 3:]), torch.stack([whole[0, 3:], fresh[1]]))


def test_a_smaller_batch_uses_the_first_rows_and_a_larger_is_refused(rng, model_file):
    net = nn.load(model_file(MODEL), backend="numpy")
    net.predict(rng.normal(size=(1, 2, 3)))
    before = net.get_state()
    assert before["LSTM/cell"].any(1).tolist() == [True, False]
    with pytest.raises(nn.Error, match="carry_rows"):
        net.train_step(np.ones((3, 2, 3)), np.ones((3, 2, 4)))
    close(net.get_state(), before, 0)


def test_training_carries_the_state_and_validation_leaves_it_alone(backend, rng, model_file):
    x, y = rng.normal(size=(3, 2, 4, 3)), rng.normal(size=(3, 2, 4, 4))
    net, native = nn.load(model_file(MODEL), backend=backend), native_layer("LSTM")
    net.set_parameters(weights_of(native, "LSTM") | net.get_state())
    native.bias_hh_l0.requires_grad = False
    optimizer, state = torch.optim.Adam(native.parameters(), 0.01), None
    for batch, target in zip(x, y, strict=True):
        output, state = native(torch.tensor(batch), state and tuple(each.detach() for each in state))
        loss = ((output - torch.tensor(target)) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        close(net.train_step(batch, target), loss)
        before = net.get_state()
        assert net.evaluate(x[0], y[0]) == net.evaluate(x[0], y[0])
        close(net.get_state(), before, 0)


def test_fit_is_the_same_with_validation_and_after_loading(rng, model_file, tmp_path):
    x, y = rng.normal(size=(6, 4, 3)), rng.normal(size=(6, 4, 4))
    plain, validated = (nn.load(model_file(MODEL), backend="numpy", seed=0) for _ in range(2))
    plain.fit(x, y, epochs=2, verbose=False)
    validated.fit(x, y, epochs=2, verbose=False, validation_data=(x[:2], y[:2]))
    close(validated.get_parameters(), plain.get_parameters(), 0)
    plain.save(tmp_path / "net.h5")
    close(nn.load(tmp_path / "net.h5", backend="numpy").predict(x[:2]), plain.predict(x[:2]), 0)


def test_rows_of_the_state_are_reset_in_the_graph(rng):
    x, done, layer = nn.Input((2, 1, 3)), nn.Input((2,), dtype="bool"), nn.layers.GRU(4, carry_rows=2, frozen=True)
    y, session, data = layer(x), nn.Session("numpy"), rng.normal(size=(2, 1, 3))
    first = session.run(y, {x: data})
    session.run(inputs={done: [True, False]}, updates=ops.reset_rows(layer.get_parameter_variable("hidden"), done))
    assert (session.run(y, {x: data}) == first).all(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.layers.GRU(2)(nn.Input((None, 3))), r"\(batch, time, width\)"),
        (lambda: nn.layers.GRU(2)(nn.Input((2, 4, 3)), nn.Input((4, 2))), r"mask must have shape \(2, 4\)"),
        (lambda: nn.layers.GRU(2)(nn.Input((2, 4, 3)), nn.Input((2, 1))), r"mask must have shape \(2, 4\)"),
        (lambda: nn.layers.LSTM(2)(nn.Input((2, 4, 3)), None, ops.ones((2, 2))), "must hold 2 tensors"),
        (lambda: nn.layers.RNN(2, carry_rows=2, direction="both"), "direction: forward"),
        (lambda: nn.layers.RNN(2, carry_rows=2)(nn.Input((3, 4, 3))), "carry_rows"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(nn.Error, match=message):
        build()
