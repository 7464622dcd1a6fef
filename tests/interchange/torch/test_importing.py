"""State dicts of small PyTorch models, which must then give the same outputs. Sizes are equal where they can be."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn as T

import nnwrap as nn
from nnwrap import interchange
from nnwrap import layers as L
from nnwrap.errors import ConfigError, FileError
from tests.interchange.helpers import assert_close, network, shaken


def trained(module):
    torch.manual_seed(0)
    for name, x in module.state_dict().items():
        if x.is_floating_point():
            x.uniform_(0.5, 1.5) if name.endswith("running_var") else x.normal_(0, 0.4)
    return module.eval()


def named(**modules):
    return trained(T.Sequential(OrderedDict(modules)))


def imported(net, module, **options):
    return net.import_torch(module.state_dict(), **options)


def run(module, *inputs):
    with torch.no_grad():
        return module(*map(torch.from_numpy, inputs))


def last(x):
    return np.moveaxis(x, 1, -1) if x.ndim > 2 else x


def batch_norm(scope):
    return L.BatchNormalization(epsilon=1e-5, scope=scope)


# PyTorch's input shape, its modules, and our layers, whose scopes are the modules' positions.
STACKS = {
    "dense": ((4,), lambda: [T.Linear(4, 4), T.PReLU()], lambda: [L.Dense(4), L.LeakyReLU(train=True)]),
    "dense-transposed": ((4,), lambda: [T.Linear(4, 4)], lambda: [L.Dense(4, transposed=True)]),
    "conv1d": ((3, 7), lambda: [T.Conv1d(3, 3, 3, 2, 1)], lambda: [L.Conv1D(3, 3, 2, 1)]),
    "transposed-1d": ((3, 5), lambda: [T.ConvTranspose1d(3, 3, 3, 2, 1)], lambda: [L.Conv1DTranspose(3, 3, 2, 1)]),
    "conv2d": ((3, 6, 5), lambda: [T.Conv2d(3, 3, 3, 2, 1)], lambda: [L.Conv2D(3, 3, 3, 2, 1)]),
    "grouped": ((4, 5, 5), lambda: [T.Conv2d(4, 6, 2, groups=2)], lambda: [L.Conv2D(2, 2, 6, groups=2)]),
    "transposed": (
        (3, 4, 5),
        lambda: [T.ConvTranspose2d(3, 3, 3, 2, 1)],
        lambda: [L.Conv2DTranspose(3, 3, strides=2, padding=1, n_outputs=3)],
    ),
    "transposed-grouped": (
        (4, 4, 3),
        lambda: [T.ConvTranspose2d(4, 6, (2, 3), 2, groups=2, dilation=2)],
        lambda: [L.Conv2DTranspose(2, 3, strides=2, n_outputs=6, groups=2, dilation=2)],
    ),
    "image-norms": (
        (4, 3, 3),
        lambda: [T.BatchNorm2d(4), T.GroupNorm(2, 4), T.InstanceNorm2d(4, affine=True)],
        lambda: [batch_norm(None), L.GroupNormalization(2), L.InstanceNormalization()],
    ),
    "norms": (
        (4,),
        lambda: [T.LayerNorm(4), T.RMSNorm(4, 1e-5)],
        lambda: [L.LayerNormalization(), L.RMSNormalization()],
    ),
    "flatten": (
        (3, 5, 4),
        lambda: [
            T.Conv2d(3, 2, 2),
            T.ReLU(),
            T.Flatten(),
            T.Dropout(),
            T.BatchNorm1d(24),
            T.LayerNorm(24),
            T.Linear(24, 24),
        ],
        lambda: [
            L.Conv2D(2, 2, 2),
            L.ReLU(),
            L.Flatten(),
            L.Dropout(),
            batch_norm(None),
            L.LayerNormalization(),
            L.Dense(24),
        ],
    ),
    "flatten-1d": (
        (3, 6),
        lambda: [T.Conv1d(3, 2, 2), T.Flatten(), T.Linear(10, 3)],
        lambda: [L.Conv1D(2, 2), L.Flatten(), L.Dense(3)],
    ),
    "flatten-after-pooling": (
        (3, 4, 6),
        lambda: [T.MaxPool2d(2), T.Flatten(), T.Linear(18, 3)],
        lambda: [L.MaxPool2D(), L.Flatten(), L.Dense(3)],
    ),
    "unflatten": (
        (5,),
        lambda: [T.Linear(5, 24), T.BatchNorm1d(24), T.ReLU(), T.Unflatten(1, (4, 2, 3)), T.ConvTranspose2d(4, 2, 2)],
        lambda: [
            *(L.Dense(24), batch_norm(None), L.ReLU(), L.Reshape([-1, 4, 2, 3], "NCHW")),
            L.Conv2DTranspose(2, 2, n_outputs=2),
        ],
    ),
}


@pytest.mark.parametrize("conv_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("name", STACKS)
def test_layers_give_pytorchs_outputs(name, conv_format, rng):
    shape, theirs, ours = STACKS[name]
    nn.set_conv_format(conv_format)
    arranged = last if conv_format == "NHWC" else np.asarray
    module, x, layers = trained(T.Sequential(*theirs())), rng.normal(size=(3, *shape)).astype("float32"), ours()
    for i, layer in enumerate(layers):
        layer.scope = str(i)
    net = network(layers, (None, *arranged(x).shape[1:]))
    report = imported(net, module)
    assert not report.missing and not report.unused
    assert_close(net.predict(arranged(x)), arranged(run(module, x).numpy()))


def test_flattened_order_is_followed_through_concat_and_a_residual(rng):
    module = named(conv=T.Conv2d(2, 3, 2), inner=T.Linear(20, 20), head=T.Linear(20, 2))
    image, extra = nn.Input((None, 3, 4, 2), "image"), nn.Input((None, 2), "extra")
    joined = L.Concat()(extra, L.Flatten()(L.Conv2D(2, 2, 3, scope="conv")(image)))
    y = L.Dense(2, scope="head")(L.Residual([L.Dense(20, scope="inner")], scope="")(joined))
    net = nn.Network(nn.models.Graph([image, extra], y), backend="numpy")
    assert "inner/weight, inner/bias, head/weight: reordered" in str(imported(net, module))
    x, e = rng.normal(size=(3, 2, 3, 4)).astype("float32"), rng.normal(size=(3, 2)).astype("float32")
    h = torch.cat([torch.from_numpy(e), run(module.conv, x).flatten(1)], 1)
    assert_close(net.predict([last(x), e]), module.head(h + module.inner(h)).detach().numpy())


def test_nothing_is_reordered_where_both_sides_flatten_alike(rng):
    module, x = named(conv=T.Conv2d(2, 3, 2), head=T.Linear(18, 2)), rng.normal(size=(3, 2, 3, 4)).astype("float32")
    features = run(module.conv, x)
    net = network(
        [L.Conv2D(2, 2, 3, scope="conv"), L.NHWC2NCHW(), L.Flatten(), L.Dense(2, scope="head")], (None, 3, 4, 2)
    )
    imported(net, module)
    assert_close(net.predict(last(x)), module.head(features.flatten(1)).detach().numpy())
    net = network([L.Conv2D(2, 2, 3, scope="conv"), L.Flatten(), L.Dense(2, scope="head")], (None, 3, 4, 2))
    imported(net, module, source_format="NHWC")
    assert_close(net.predict(last(x)), module.head(features.permute(0, 2, 3, 1).flatten(1)).detach().numpy())


def test_an_order_that_cannot_be_followed_is_refused_or_noted():
    module = named(conv=T.Conv2d(2, 3, 2))
    with pytest.raises(ConfigError, match=r"through this slice. Build the model with conv_format NCHW"):
        imported(
            network([L.Conv2D(2, 2, 3, scope="conv"), L.Flatten(), L.Anonymous("x[:, :4]")], (None, 3, 4, 2)), module
        )
    report = imported(network([L.Conv2D(2, 2, 3, scope="conv"), L.Flatten()], (None, 3, 4, 2)), module)
    assert "Flatten/output holds a flattened image" in str(report)
    report = imported(network([L.Conv2D(2, 2, 3, scope="conv"), L.Reshape([-1, 6, 3, 1])], (None, 3, 4, 2)), module)
    assert "Reshape regroups an image's channels" in str(report)


def test_noise_does_not_hide_the_flattened_order():
    module = named(conv=T.Conv2d(2, 3, 2), head=T.Linear(18, 2))
    noise = L.Anonymous("x + NormalRandom()")
    net = network([L.Conv2D(2, 2, 3, scope="conv"), L.Flatten(), noise, L.Dense(2, scope="head")], (None, 3, 4, 2))
    assert "head/weight: reordered" in str(imported(net, module))


def test_an_input_that_is_flattened_at_once_is_fed_as_in_pytorch(rng):
    module, x = named(flat=T.Flatten(), fc=T.Linear(24, 2)), rng.normal(size=(2, 3, 2, 4)).astype("float32")
    net = network([L.Flatten(), L.Dense(2, scope="fc")], (None, 3, 2, 4))
    assert "Flatten must get its input in NCHW" in str(imported(net, module))
    assert_close(net.predict(x), run(module, x).numpy())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_stack_of_bidirectional_recurrent_layers(kind, bias, rng):
    module = named(rnn=getattr(T, kind)(4, 4, 2, bias=bias, batch_first=True, bidirectional=True))
    layers = [getattr(L, kind)(4, return_sequences=True, direction="both", scope=f"rnn/l{i}") for i in range(2)]
    net, x = shaken(network(layers, (None, None, 4)), rng), rng.normal(size=(3, 5, 4)).astype("float32")
    imported(net, module)
    assert_close(net.predict(x), run(module, x)[0].numpy())


def test_a_cell_loads_into_a_layer_with_carried_state(rng):
    module, x = named(cell=T.LSTMCell(4, 4)), rng.normal(size=(3, 4)).astype("float32")
    net = network([L.LSTM(4, carry_rows=3, scope="cell")], (None, None, 4))
    assert not imported(net, module).missing
    assert_close(net.predict(x[:, None]), run(module, x)[0].numpy())


@pytest.mark.parametrize("width", [6, 5])  # PyTorch packs q, k and v only when their inputs are equally wide
def test_attention(width, rng):
    module = named(attn=T.MultiheadAttention(6, 2, kdim=width, vdim=width, batch_first=True))
    inputs = [nn.Input((None, 3, 6), "x"), nn.Input((None, 4, width), "memory")]
    net = nn.Network(nn.models.Graph(inputs, L.MultiHeadAttention(2, scope="attn")(*inputs)), backend="numpy")
    imported(net, module)
    x, memory = (rng.normal(size=(2, *each.shape[1:])).astype("float32") for each in inputs)
    assert_close(net.predict([x, memory]), run(module.attn, x, memory, memory)[0].numpy())


def tied():
    words, head = L.Embedding(4, 4, scope="words"), L.Dense(4, with_bias=False, transposed=True, scope="head")
    ids = nn.Input((None, 3), "ids", "int64")
    rows = words(ids)
    head.set_parameter_variables(weight=words.get_parameter_variable("weight"))
    return nn.Network(nn.models.Graph(ids, head(rows)), backend="numpy")


def test_a_tied_weight_loads_from_either_name_unless_they_differ():
    net, module = tied(), named(words=T.Embedding(4, 4), head=T.Linear(4, 4, bias=False))
    with pytest.raises(FileError, match=r"words.weight and head.weight differ"):
        imported(net, module)
    module.head.weight, ids = module.words.weight, np.array([[0, 3, 1]])
    for skip in ((), "head", "words"):
        net.session.initialize(net.get_parameters_to_serialize(), reset=True)
        assert imported(net, module, skip=skip).loaded == ["words/weight"]
        assert_close(net.predict(ids), run(module, ids).numpy())


def test_a_padding_row_that_is_not_zero_is_refused():
    with pytest.raises(FileError, match="row 1 is not zero"):
        imported(network([L.Embedding(4, 2, 1, scope="e")], (None,), "int64"), named(e=T.Embedding(4, 2)))


def test_rename_replaces_whole_parts_once():
    module = named(a=T.Linear(2, 2), b=named(a=T.Linear(2, 2)), ab=T.Linear(2, 2))
    net = network([L.Dense(2, scope=scope) for scope in ("b", "a.c", "top/ab")], (None, 2))
    imported(net, module, rename={"^a": "b", "b": "a", "a": "c", "ab": "top.ab"})
    for scope, layer in {"b": module.a, "a.c": module.b.a, "top/ab": module.ab}.items():
        np.testing.assert_array_equal(net.get_parameters()[f"{scope}/weight"], layer.weight.detach().T)
    with pytest.raises(ConfigError, match=r"cannot rename 'abc'.*Did you mean 'ab'"):
        imported(net, module, rename={"abc": "x"})
    with pytest.raises(ConfigError, match=r"both 'a.weight' and 'ab.weight'"):
        imported(net, module, rename={"ab": "a"})


def test_every_mismatch_is_reported_at_once():
    module = named(body=T.Linear(2, 3), norm=T.BatchNorm1d(3), fc=T.Linear(3, 5), spare=T.Linear(1, 1, bias=False))
    layers = [L.Dense(3, scope="body"), L.BatchNormalization(scope="norm"), L.Dense(4, scope="fc")]
    net = network([*layers, L.Dense(1, with_bias=False, scope="new")], (None, 2))
    with pytest.raises(FileError) as caught:
        imported(net, module)
    for part in ("fc/weight: expected shape (3, 4), but fc.weight (5, 3)", "dict: new.weight", "dict: spare.weight"):
        assert part in str(caught.value)
    report = imported(net, module, skip="fc", strict=False)
    assert report.missing == ["fc/weight", "fc/bias", "new/weight"]
    assert report.unused == ["fc.weight", "fc.bias", "spare.weight"]
    assert "norm: epsilon is 0.0001" in str(report) and "holds no epsilon, padding" in str(report)


def test_a_custom_layers_arrays_are_copied_and_noted():
    class Mixer(nn.Layer):
        def build(self, x):
            return x @ self.parameter("mix", (2, 2))

    net, mix = network([Mixer(scope="m")], (None, 2)), np.arange(4.0).reshape(2, 2)
    arrays, report = interchange.from_torch(net.model, {"m.mix": mix})
    np.testing.assert_array_equal(arrays["m/mix"], mix)
    assert "m/mix: copied in the layout that it had" in str(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_files_of_other_float_types(dtype, tmp_path):
    module = named(fc=T.Linear(2, 2)).to(dtype)
    save_file(module.state_dict(), tmp_path / "w.safetensors")
    arrays, _ = interchange.from_torch(network([L.Dense(2, scope="fc")], (None, 2)).model, tmp_path / "w.safetensors")
    np.testing.assert_array_equal(arrays["fc/weight"], module.fc.weight.detach().float().T, strict=True)


@pytest.mark.parametrize("data", [b"", pickle.dumps({"fc.weight": [1.0]}), b"\x10\0\0\0\0\0\0\0{"])
def test_other_files_are_refused(data, tmp_path):
    (tmp_path / "w.safetensors").write_bytes(data)
    with pytest.raises(FileError, match=r"w.safetensors: this is not a whole safetensors file"):
        interchange.from_torch(network([L.Dense(2)], (None, 2)).model, tmp_path / "w.safetensors")


@pytest.mark.parametrize("entry", ["state_dict", "model", "model_state_dict"])
def test_a_checkpoint_gives_its_state_dict(entry, rng):
    net, module = network([L.Dense(2, scope="fc")], (None, 2)), named(fc=T.Linear(2, 2))
    net.import_torch({"epoch": 3, "model": "mlp", "optimizer": {"lr": 0.1}} | {entry: module.state_dict()})
    x = rng.normal(size=(3, 2)).astype("float32")
    assert_close(net.predict(x), run(module, x).numpy())


def test_another_checkpoint_or_a_module_is_refused_with_what_to_pass():
    model, module = network([L.Dense(2, scope="fc")], (None, 2)).model, named(fc=T.Linear(2, 2))
    with pytest.raises(FileError, match=r"'net' is not an array.*pass checkpoint\['net'\]"):
        interchange.from_torch(model, {"epoch": 3, "net": module.state_dict()})
    with pytest.raises(ConfigError, match="state_dict"):
        interchange.from_torch(model, module)


def test_tensors_in_bfloat16_that_have_gradients_are_read():
    module = named(fc=T.Linear(2, 2)).to(torch.bfloat16)
    arrays, _ = interchange.from_torch(
        network([L.Dense(2, scope="fc")], (None, 2)).model, dict(module.named_parameters())
    )
    np.testing.assert_array_equal(arrays["fc/weight"], module.fc.weight.detach().float().T, strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_that_is_not_finite_is_refused_unless_it_is_left_out(value, dtype, tmp_path):
    state = named(body=T.Linear(2, 2), fc=T.Linear(2, 2)).to(dtype).state_dict()
    state["fc.weight"][1, 0] = value
    save_file(state, tmp_path / "w.safetensors")
    both, body = (network([L.Dense(2, scope=s) for s in scopes], (None, 2)) for scopes in (["body", "fc"], ["body"]))
    for source in (state, tmp_path / "w.safetensors"):
        with pytest.raises(FileError, match=rf"fc.weight is not finite: it holds {value} at \[1, 0\]"):
            both.import_torch(source, strict=False)
        assert both.import_torch(source, skip="fc").loaded == ["body/weight", "body/bias"]
        assert body.import_torch(source, strict=False).unused


def test_an_import_that_would_load_nothing_is_an_error():
    net = network([L.Dense(2, scope="head"), L.LayerNormalization()], (None, 2))
    with pytest.raises(FileError, match=r"(?s)no name matches.*head/weight.*fc.weight"):
        imported(net, named(fc=T.Linear(2, 2)), strict=False)


def test_skip_exempts_new_layers_and_the_rest_stays_strict(rng):
    module = named(body=T.Linear(2, 2))
    layers = [L.Dense(2, scope="body"), L.LayerNormalization(scope="new/norm"), L.Dense(2, scope="new/fc")]
    net = shaken(network(layers, (None, 2)), rng)
    before = net.get_parameters("new")
    assert imported(net, module, skip="new").missing == list(before)
    np.testing.assert_equal(net.get_parameters("new"), before)
    np.testing.assert_array_equal(net.get_parameters()["body/weight"], module.body.weight.detach().T)
    with pytest.raises(FileError, match=r"missing from the state dict: new.fc.bias\n"):
        imported(net, module, skip="new.fc.weight")
    with pytest.raises(FileError, match=r"unused in the state dict: old.weight"):
        imported(net, named(body=T.Linear(2, 2), old=T.Linear(2, 2)), skip="new")
    with pytest.raises(ConfigError, match=r"'nwe/fc' matches no name. Did you mean 'new/fc'"):
        imported(net, module, skip=["new", "nwe.fc"])


@pytest.mark.parametrize("skip", ["conv.weight", "features/weight", "features/filter"])
def test_skip_takes_a_name_as_either_side_spells_it(skip):
    net = network([L.Conv1D(2, 3, scope="features")], (None, 5, 2))
    report = imported(net, named(conv=T.Conv1d(2, 2, 1)), rename={"conv": "features"}, skip=skip)
    assert (report.loaded, report.missing, report.unused) == (["features/bias"], ["features/filter"], ["conv.weight"])


def test_padding_before_an_average_pool_counts_in_its_mean(rng):
    layers = [L.Anonymous("pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])"), L.AveragePool2D(3, 2)]
    x = rng.normal(size=(2, 3, 5, 5)).astype("float32")
    assert_close(network(layers, (None, 5, 5, 3)).predict(last(x)), last(run(T.AvgPool2d(3, 2, 1), x).numpy()))


def test_a_users_layer_declares_its_own_layout(rng):
    class Bilinear(nn.Layer):
        def build(self, x):
            table = self.parameter("table", (3, 3, 2))
            return nn.ops.reduce_sum(x[:, :, None, None] * x[:, None, :, None] * table, (1, 2)) + self.parameter(
                "shift", [2]
            )

        def torch_layout(self):
            table = nn.Stored("weight", convert=lambda weight: weight.transpose(1, 2, 0))
            return nn.Layout({"table": table, self.bias_slot: nn.Stored("bias")})

        bias_slot = "shift"

    native, x = torch.nn.ModuleDict({"pair": torch.nn.Bilinear(3, 3, 2)}), rng.random((4, 3), "float32")
    net = nn.Network(nn.models.Sequential([Bilinear(scope="pair")], (None, 3)), backend="numpy")
    net.import_torch(native.state_dict())
    np.testing.assert_allclose(net.predict(x), native["pair"](*[torch.tensor(x)] * 2).detach(), atol=1e-6)
    Bilinear.bias_slot = "shfit"
    with pytest.raises(nn.Error, match="Did you mean 'shift'"):
        net.import_torch(native.state_dict())
