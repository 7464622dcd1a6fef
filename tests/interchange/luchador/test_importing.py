"""Files laid out as luchador wrote them, against Theano's and TensorFlow's arithmetic done by hand."""

import h5py
import numpy as np
import pytest
import torch
from torch.nn import functional

import nnwrap as nn
from nnwrap import layers as L
from nnwrap.errors import FileError
from tests.interchange.helpers import assert_close, network

THEANO = {"LUCHADOR_NN_BACKEND": "theano", "LUCHADOR_NN_CONV_FORMAT": "NHWC"}  # the second tag can be false
TENSORFLOW = {"LUCHADOR_NN_BACKEND": "tensorflow", "LUCHADOR_NN_CONV_FORMAT": "NHWC"}


@pytest.fixture
def write(tmp_path):
    def write(arrays, tags=None):
        with h5py.File(tmp_path / "old.h5", "w") as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array, chunks=True if np.ndim(array) else None)
            for name, value in (tags or {}).items():
                file[name] = np.bytes_(value)
        return tmp_path / "old.h5"

    return write


def convolved(x, filters, stride=1, margin=(0, 0)):
    """Theano's true convolution of (n, c, h, w) with (out, in, h, w), from its definition."""
    x = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in margin)])
    height, width = filters.shape[2:]
    y = np.zeros((len(x), len(filters), x.shape[2] - height + 1, x.shape[3] - width + 1))
    for a, b in np.ndindex(height, width):
        behind = x[:, :, height - 1 - a : x.shape[2] - a, width - 1 - b : x.shape[3] - b]
        y += np.einsum("nchw,oc->nohw", behind, filters[:, :, a, b])
    return y[:, :, ::stride, ::stride]


def small(conv_format="NHWC", size=3, **options):
    nn.set_conv_format(conv_format)
    layers = [L.Conv2D(size, size, 3, scope="conv", **options), L.ReLU(), L.Flatten(), L.Dense(2, scope="fc")]
    return network(layers, (None, 6, 5, 3) if conv_format == "NHWC" else (None, 3, 6, 5))


def weights(rng, rows=36, size=3):
    shapes = {"conv/filter": (3, 3, size, size), "conv/bias": (3,), "fc/weight": (rows, 2), "fc/bias": (2,)}
    return {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}


def head(features, arrays):
    return np.maximum(features, 0).reshape(len(features), -1) @ arrays["fc/weight"] + arrays["fc/bias"]


def assert_is_theanos(net, arrays, rng, **options):
    x = rng.normal(size=(2, 3, 6, 5))
    expected = head(convolved(x, arrays["conv/filter"], **options) + arrays["conv/bias"][:, None, None], arrays)
    assert_close(net.predict(x if net.model.conv_format == "NCHW" else x.transpose(0, 2, 3, 1)), expected)


@pytest.mark.parametrize("conv_format", ["NHWC", "NCHW"])
def test_a_theano_file_with_a_filter_that_fits_either_layout(conv_format, write, rng):
    net, arrays = small(conv_format), weights(rng)
    report = net.load_parameters(write(arrays, THEANO))
    assert not report.unused and not report.missing
    assert_is_theanos(net, arrays, rng)


@pytest.mark.parametrize("conv_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("written_in", ["NHWC", "NCHW"])
def test_a_tensorflow_file(written_in, conv_format, write, rng):
    net, arrays, x = small(conv_format), weights(rng), rng.normal(size=(2, 6, 5, 3))
    net.load_parameters(write(arrays, TENSORFLOW | {"LUCHADOR_NN_CONV_FORMAT": written_in}))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    features = np.einsum("nhwcab,abco->nhwo", windows, arrays["conv/filter"]) + arrays["conv/bias"]
    expected = head(features if written_in == "NHWC" else features.transpose(0, 3, 1, 2), arrays)
    assert_close(net.predict(x if conv_format == "NHWC" else x.transpose(0, 3, 1, 2)), expected)


def test_an_untagged_file_is_read_by_its_shapes_or_asks_for_its_origin(write, rng):
    net, arrays = small(), weights(rng)
    with pytest.raises(FileError, match=r'old.h5: .*conv/filter.*origin="theano" or origin="tensorflow"'):
        net.load_parameters(write(arrays))
    net.load_parameters(write(arrays), origin="theano")
    assert_is_theanos(net, arrays, rng)
    net, arrays = small(size=2), weights(rng, 60, 2)
    net.load_parameters(write(arrays))
    assert_is_theanos(net, arrays, rng)
    net.load_parameters(write(ours := net.get_parameters()))
    np.testing.assert_equal(net.get_parameters(), ours)


def test_load_takes_a_luchador_file_for_its_parameters(write, rng, model_file):
    arrays = weights(rng)
    net = nn.load(model_file(small().model.to_yaml()), backend="numpy", parameters=write(arrays), origin="theano")
    assert_is_theanos(net, arrays, rng)


def test_flatten_alone_can_make_a_file_ambiguous(write, rng):
    arrays = {"fc/weight": rng.normal(size=(12, 2)), "fc/bias": np.ones(2)}
    assert network([L.Dense(2, scope="fc")], (None, 12)).load_parameters(write(arrays)).loaded == list(arrays)
    with pytest.raises(FileError, match="fc/weight depends on that"):
        network([L.MaxPool2D(), L.Flatten(), L.Dense(2, scope="fc")], (None, 4, 4, 3)).load_parameters(write(arrays))


def test_a_skipped_filter_does_not_settle_the_origin(write, rng):
    net = network([L.Conv2D(3, 3, 3, scope="conv"), L.Conv2D(1, 1, 2, scope="head")], (None, 6, 5, 3))
    shapes = {"conv/filter": (3, 3, 3, 3), "conv/bias": (3,), "head/filter": (7, 3, 1, 1), "head/bias": (7,)}
    path = write({name: rng.normal(size=shape) for name, shape in shapes.items()})
    with pytest.raises(FileError, match="does not say which backend"):
        net.load_parameters(path, skip="head")
    assert net.load_parameters(path, skip="head", origin="theano").loaded == ["conv/filter", "conv/bias"]


def test_a_skipped_layer_is_not_refused_for_its_padding(write, rng):
    net, contents = small(padding="full"), nn.storage.read_file(write(weights(rng), TENSORFLOW))
    with pytest.raises(FileError, match="padding: full"):
        nn.interchange.from_luchador(net.model, contents)
    assert "fc/bias" in nn.interchange.from_luchador(net.model, contents, skip="conv").parameters


def test_a_wrong_origin_is_refused(write, rng, tmp_path):
    net = small()
    with pytest.raises(FileError, match="says that theano wrote it"):
        net.load_parameters(write(weights(rng), THEANO), origin="tensorflow")
    with pytest.raises(nn.errors.ConfigError, match="origin"):
        net.load_parameters(write(weights(rng)), origin="keras")
    net.save(tmp_path / "new.h5")
    with pytest.raises(FileError, match="nnwrap wrote this file"):
        net.load_parameters(tmp_path / "new.h5", origin="theano")


@pytest.mark.parametrize(("size", "stride", "agree"), [(3, 1, True), (1, 2, True), (3, 2, False), (2, 1, False)])
def test_theanos_same_padding_is_right_or_refused_with_the_one_to_write(size, stride, agree, write, rng):
    margin = (size // 2,) * 2
    arrays = weights(rng, convolved(np.zeros((1, 3, 6, 5)), np.zeros((3, 3, size, size)), stride, margin).size, size)
    net = small(size=size, strides=stride, padding="same")
    if not agree:
        with pytest.raises(FileError, match=r"layer conv: .*write `padding: \[1, 1\]`"):
            net.load_parameters(write(arrays, THEANO))
        net = small(size=size, strides=stride, padding=[1, 1])
    net.load_parameters(write(arrays, THEANO))
    assert_is_theanos(net, arrays, rng, stride=stride, margin=margin)


def test_what_tensorflow_ran_differently_is_refused(write, rng):
    with pytest.raises(FileError, match="Write `padding: valid`"):
        small(padding="full").load_parameters(write(weights(rng), TENSORFLOW))
    net = network([L.BatchNormalization(data_format="NCHW")], (None, 3, 2, 3))
    with pytest.raises(FileError, match="columns instead of its channels"):
        net.load_parameters(write(net.get_parameters(), TENSORFLOW | {"LUCHADOR_NN_CONV_FORMAT": "NCHW"}))


def test_a_theano_decoder_with_the_early_name_for_filters(write, rng):
    layers = [
        L.Dense(18, scope="fc"),
        L.Reshape([-1, 3, 2, 3], "NCHW"),
        L.Conv2DTranspose(3, 3, n_outputs=3, scope="up"),
    ]
    shapes = {"fc/weight": (4, 18), "fc/bias": (18,), "up/weight": (3, 3, 3, 3), "up/bias": (3,)}
    net, arrays, x = (
        network(layers, (None, 4)),
        {k: rng.normal(size=v) for k, v in shapes.items()},
        rng.normal(size=(2, 4)),
    )
    net.load_parameters(write(arrays, THEANO))
    image = torch.from_numpy(x @ arrays["fc/weight"] + arrays["fc/bias"]).reshape(2, 3, 2, 3)
    filters = torch.from_numpy(arrays["up/weight"]).flip(2, 3)
    expected = functional.conv_transpose2d(image, filters, torch.from_numpy(arrays["up/bias"]))
    assert_close(net.predict(x), expected.permute(0, 2, 3, 1).numpy())


def test_renamed_and_partial_loads_are_converted_too(write, rng):
    net, arrays = small(), weights(rng)
    path = write({f"old/{name}": x for name, x in arrays.items()}, THEANO)
    assert net.load_parameters(path, rename={"old": ""}, only="conv").loaded == ["conv/filter", "conv/bias"]
    net.load_parameters(path, rename={"old": ""}, only="fc")
    assert_is_theanos(net, arrays, rng)


def theano_adam(arrays, x, y, steps):
    """The weights and the file after some steps of Adam on a Theano-shaped model."""
    values = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    adam = torch.optim.Adam(values.values(), 0.01)
    for _ in range(steps):
        features = functional.conv2d(torch.from_numpy(x), values["conv/filter"].flip(2, 3), values["conv/bias"])
        adam.zero_grad()
        loss = features.relu().flatten(1) @ values["fc/weight"] + values["fc/bias"] - torch.from_numpy(y)
        loss.square().mean().backward()
        adam.step()
    state = {f"opt/beta{i}_power": np.float32(beta ** (steps + 1)) for i, beta in ((1, 0.9), (2, 0.999))}
    for name, value in values.items():
        state |= {f"opt/{name}/m": adam.state[value]["exp_avg"], f"opt/{name}/v": adam.state[value]["exp_avg_sq"]}
    return {name: value.detach().numpy() for name, value in values.items()}, state


def test_training_goes_on_from_the_optimizers_slots(write, rng):
    arrays, x, y = weights(rng), rng.normal(size=(4, 3, 6, 5)), rng.normal(size=(4, 2))
    net, (trained, state) = small(), theano_adam(arrays, x, y, 3)
    net.configure(cost="MSE", optimizer={"Adam": {"learning_rate": 0.01}})
    net.restore(write(trained | state, THEANO))
    net.train_step(x.transpose(0, 2, 3, 1), y)
    assert_is_theanos(net, theano_adam(arrays, x, y, 4)[0], rng)


def test_another_kind_of_optimizer_starts_afresh(write, rng):
    net, arrays = small(), weights(rng)
    adamax = {"Adam/fc/bias/m": np.ones(2), "Adam/fc/bias/u": np.ones(2), "Adam/beta1_power": 0.5}
    with pytest.warns(UserWarning, match="Adam starts afresh"):
        net.restore(write(arrays | adamax, THEANO))
    assert not any(name.endswith(("/m", "/step")) for name in net.snapshot().optimizer)


def test_a_session_loads_parameters_and_slots(write, rng):
    arrays, x, y = weights(rng), rng.normal(size=(4, 3, 6, 5)), rng.normal(size=(4, 2))
    trained, state = theano_adam(arrays, x, y, 3)
    image = nn.Input((None, 6, 5, 3))
    output = L.Dense(2, scope="fc")(L.Flatten()(L.ReLU()(L.Conv2D(3, 3, 3, scope="conv")(image))))
    step = nn.optimizers.Adam(0.01, scope="opt").minimize(nn.ops.reduce_mean(nn.ops.square(output - y)))
    session = nn.Session(backend="numpy")
    session.load_from_file(write(trained | state), origin="theano")
    session.run(inputs={image: x.transpose(0, 2, 3, 1)}, updates=step)
    assert_close(session.run(nn.get_variable("conv/bias")), theano_adam(arrays, x, y, 4)[0]["conv/bias"])


@pytest.mark.parametrize(("steps", "least", "most"), [(0, 0, 0), (5000, 5000, 5000), (10**6, 80_000, 10**6)])
def test_the_step_is_read_from_the_power_that_lasts_longest(steps, least, most):
    powers = {f"Adam/beta{i}_power": np.array(np.float32(b) ** (steps + 1)) for i, b in ((1, 0.9), (2, 0.999))}
    contents = nn.interchange.from_luchador(small().model, nn.storage.Contents(powers, tags=THEANO))
    assert not contents.parameters and least <= contents.optimizer["Adam/step"] <= most
