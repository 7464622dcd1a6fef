"""Users' own layers, initializers and ops, and what check_layer finds in them."""

import os
import subprocess
import sys

import numpy as np
import pytest

import nnwrap as nn
from nnwrap import layers as L
from nnwrap import ops
from nnwrap.testing import check_layer
from tests.layers.tools import apply

QUICK = ["torch", "numpy"]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(nn.registry, "_custom", dict(nn.registry._custom))


class Amplify(nn.Layer):
    start: float = 1.0

    def build(self, x: nn.Tensor) -> nn.Tensor:
        return x * self.parameter("gain", x.shape[-1:], nn.initializers.ConstantInitializer(self.start))


class GridFromSetup(nn.Layer):
    size: int = 3

    def setup(self):
        self.rows = [[L.Dense(self.size) for _ in range(2)] for _ in range(2)]

    def build(self, x):
        for row in self.rows:
            x = sum(layer(x) for layer in row)
        return x


class GridFromBuild(nn.Layer):
    def build(self, x):
        for row in [[L.Dense(3) for _ in range(2)] for _ in range(2)]:
            x = sum(layer(x) for layer in row)
        return x


class GridFromArguments(nn.Layer):
    rows: list[list[nn.Layer]]

    def build(self, x):
        for row in self.rows:
            x = sum(layer(x) for layer in row)
        return x


class GridMadeOnce(nn.Layer):
    def build(self, x):
        if not hasattr(self, "head"):
            self.head = L.Dense(3)
        self.body = L.Block([L.Dense(3), L.Dense(3)])
        return L.Dense(3)(self.body(self.head(x)))


class GridOfModels(nn.Layer):
    def setup(self):
        self.towers = {name: nn.models.Sequential([L.Dense(3), L.Dense(3)]) for name in "ab"}

    def build(self, x):
        return self.towers["a"](x) + self.towers["b"](x)


GRIDS = [
    GridFromSetup,
    GridFromBuild,
    GridMadeOnce,
    GridOfModels,
    lambda: GridFromArguments([[L.Dense(3), {"Dense": {"n_nodes": 3}}] for _ in range(2)]),
]


@pytest.mark.parametrize("make", GRIDS)
def test_child_layers_are_trained_saved_and_shared(make, rng, tmp_path):
    layer, x = make(), nn.Input((None, 3))
    net = nn.Network(nn.models.Graph(x, layer(layer(x))), backend="numpy", cost="MSE", seed=0)
    data, before = rng.normal(size=(8, 3)), net.get_parameters()
    assert len(before) == 8 == len(nn.list_variables())
    net.train_step(data, data)
    net.save(tmp_path / "net.h5")
    twin = nn.load(tmp_path / "net.h5", backend="numpy")
    assert all((value != before[name]).all() for name, value in twin.get_parameters().items())
    np.testing.assert_array_equal(twin.predict(data), net.predict(data))
    np.testing.assert_array_equal(*net.session.run([layer.output, layer(x)], {x: data}))
    check_layer(make(), (None, 3), backends=["numpy"])


def test_children_made_in_build_can_be_tied():
    class Autoencoder(nn.Layer):
        def build(self, x):
            encoder, decoder = L.Dense(2), L.Dense(3, with_bias=False, transposed=True)
            code = encoder(x)
            decoder.set_parameter_variables(weight=encoder.get_parameter_variable("weight"))
            return decoder(code)

    def expected(x, p):
        return (x @ p["Dense/weight"] + p["Dense/bias"]) @ p["Dense/weight"].T

    check_layer(Autoencoder(), (None, 3), expected, ["numpy"])
    (built := L.Dense(2))(nn.Input((None, 2)))
    with pytest.raises(nn.Error, match="already built"):
        built.set_parameter_variables(weight=nn.get_variable("other", (2, 2)))


def test_children_whose_arguments_follow_the_input_are_never_confused():
    class Doubled(nn.Layer):
        def build(self, x):
            return L.TrueDiv(x.shape[-1])(x)

    class Sized(nn.Layer):
        def build(self, x):
            return L.Dense(x.shape[1])(x)

    doubled, sized = Doubled(), Sized()
    assert [apply(doubled, np.ones((1, n)))[0, 0] for n in (2, 4)] == [0.5, 0.25]
    sized(nn.Input((None, 2, 3)))
    with pytest.raises(nn.Error, match=r"layer Sized: .*cannot be shared"):
        sized(nn.Input((None, 4, 3)))


@pytest.mark.parametrize("error", [nn.Error, ZeroDivisionError])
def test_a_failed_build_leaves_no_trace(error):
    class Picky(GridFromSetup):
        def build(self, x):
            y = L.Dropout()(super().build(x))
            if x.shape[-1] == 2:
                raise error
            return y

    def outcome(first_try):
        with nn.Namespace():
            layer = Picky(scope="p")
            if first_try:
                with pytest.raises(error):
                    layer(nn.Input((None, 2)))
            return apply(layer, np.ones((4, 5)), training=True).tolist(), [v.name for v in nn.list_variables()]

    assert outcome(True) == outcome(False)


class Peak(nn.Layer):
    def build(self, x):
        peak = self.state("peak", (), 1, x.dtype)
        self.update(peak, lambda old: ops.maximum(old, ops.reduce_max(abs(x))))
        return x / peak


def test_state_is_saved_and_updated_but_not_trained(backend, tmp_path):
    net = nn.Network(nn.models.Sequential([Peak(), Amplify()], (None, 1)), backend=backend, cost="MSE")
    assert [v.name for v in net.model.get_parameters_to_train()] == ["Amplify/gain"]
    net.train_step([[4.0]], [[4.0]])
    net.evaluate([[100.0]], [[0.0]])
    net.freeze("Peak")
    net.train_step([[100.0]], [[25.0]])
    net.save(tmp_path / "net.h5")
    assert nn.load_parameters(tmp_path / "net.h5")["Peak/peak"] == 4


def test_two_updates_in_one_call_fold_too():
    class Twice(nn.Layer):
        def build(self, x):
            n = self.state("n", (), 1)
            self.update(n, lambda old: old + 1)
            self.update(n, lambda old: old * 10)
            return x

    layer, session = Twice(), nn.Session("numpy")
    session.run(layer(layer(ops.constant([1.0]))), training=True)
    assert session.run("Twice/n") == 210


def test_yaml_knows_a_custom_layer_and_checks_its_arguments(model_file):
    text = "input: {shape: [null, 2]}\nlayers:\n  - Amplify: {%s}\n"
    assert nn.load(model_file(text % "start: 2"), backend="numpy").predict([[1, 2]]).tolist() == [[2, 4]]
    with pytest.raises(nn.Error, match=r"model.yaml:3.*Did you mean 'start'"):
        nn.load(model_file(text % "strat: 2"))
    with pytest.raises(nn.Error, match="start must be a number"):
        Amplify("two")


def test_defining_a_class_again_replaces_it():
    for factor in (2, 3):

        class Cell(nn.Layer):
            times: int = factor

            def build(self, x):
                return x * self.times

        assert nn.fetch_layer("cell") is Cell
        assert apply(nn.make_node("Cell"), np.ones(1)) == factor


def test_a_custom_class_may_take_a_built_in_name_without_changing_saved_files(tmp_path):
    nn.Network(nn.models.Sequential(["ReLU"], (None, 1)), backend="numpy").save(tmp_path / "net.h5")

    class ReLU(Amplify):
        pass

    assert nn.fetch_layer("ReLU") is ReLU
    assert nn.load(tmp_path / "net.h5", backend="numpy").predict([[-1.0]]) == 0


def test_a_file_whose_class_is_not_imported_names_it(tmp_path):
    nn.Network(nn.models.Sequential([Amplify(2)], (None, 1)), backend="numpy").save(tmp_path / "net.h5")
    nn.registry._custom.clear()
    with pytest.raises(nn.Error, match=f"'Amplify' is not defined yet.*{__name__}.*--import"):
        nn.load(tmp_path / "net.h5")
    assert nn.load_parameters(tmp_path / "net.h5")["Amplify/gain"] == [2]


def test_the_command_line_finds_classes_in_files_and_plugins(tmp_path, model_file):
    source = "import nnwrap as nn\nclass %s(nn.Layer):\n    def build(self, x):\n        return x\n"
    (tmp_path / "mine.py").write_text(source % "FromFile")
    (tmp_path / "plugin.py").write_text(source % "FromPlugin")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[nnwrap.plugins]\nlayers = plugin\n")
    model = model_file("input: {shape: [null, 2]}\nlayers: [FromFile, FromPlugin]\n")
    command = [sys.executable, "-m", "nnwrap", "check", model, "--import", tmp_path / "mine.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0 and "FromFile" in done.stdout and "FromPlugin" in done.stdout, done.stderr


def test_a_custom_initializer_is_seeded_checked_and_saved(tmp_path):
    class SignsInitializer(nn.Initializer):
        size: float = 1.0

        def draw(self, shape, rng):
            return rng.choice([-self.size, self.size], shape)

    class Flat(nn.Initializer):
        def draw(self, shape, rng):
            return np.zeros(1)

    model = nn.models.Sequential([L.Dense(8, {"weight": {"Signs": {"size": 2}}})], (None, 8))
    net = nn.Network(model, backend="numpy", seed=0)
    net.save(tmp_path / "net.h5")
    twin = nn.load(tmp_path / "net.h5", backend="numpy")
    twin.session.initialize(reset=True)
    assert np.unique(net.get_parameters()["Dense/weight"]).tolist() == [-2, 2]
    np.testing.assert_equal(twin.get_parameters(), net.get_parameters())
    with pytest.raises(nn.Error, match=r"Flat drew shape \(1,\) for v \(2,\)"):
        nn.Session("numpy").run(nn.get_variable("v", [2], initializer="Flat"))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"__init__": lambda self: None}, "annotated class attributes"),
        ({"__annotations__": {"kind": str}, "kind": "a"}, "cannot have an argument 'kind'"),
        ({"__annotations__": {"output": int}}, "cannot have an argument 'output'"),
        ({"build": lambda self, x, training=False: x}, "by_mode"),
        ({"call": lambda self, x: x}, "must define build"),
        ({"build": lambda self, x: None}, "must return a tensor"),
        ({"setup": lambda self: self.parameter("w", [1])}, "only inside build"),
        ({"build": lambda self, x: self.add_loss(x)}, "must be a scalar"),
        ({"build": lambda self, x: self.parameter("w", x.shape)}, "needs a known size"),
    ],
)
def test_common_mistakes_get_a_repair(members, message):
    with pytest.raises(nn.Error, match=message):
        type("Mistaken", (nn.Layer,), members)()(nn.Input((None, 2)))


def sinh_layer(shape=None, gradient=lambda g, y, x: g * ops.sqrt(1 + y * y), **kernels):
    """A layer around a custom op, whose parts can be replaced."""
    sinh = ops.custom("sinh", {"numpy": np.sinh, "torch": lambda x: x.sinh()} | kernels, shape, gradient)

    class Sinh(nn.Layer):
        def build(self, x):
            return sinh(x * self.parameter("gain", (), 1))

    return Sinh()


def test_a_custom_op_runs_on_every_backend_with_a_kernel():
    import jax.numpy as jnp
    import tensorflow as tf

    check_layer(sinh_layer(jax=jnp.sinh, tensorflow=tf.sinh), (None, 4), lambda x, p: np.sinh(x * p["gain"]))


def test_a_missing_kernel_is_a_clear_error():
    with pytest.raises(nn.errors.BackendError, match=r"layer Sinh: .*sinh.*jax"):
        apply(sinh_layer(), np.ones((1, 2)), "jax")


def test_unwrap_gives_a_native_copy(backend):
    v, session = nn.get_variable("v", [2], initializer=1), nn.Session(backend, device="cpu")
    native = session.unwrap(v)
    session.run(updates=v.assign_add(1))
    assert type(native).__module__.startswith(backend) and np.asarray(native).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ({"gradient": lambda g, y, x: g * ops.sqrt(1 + y * y) * 1.001}, "differs from finite differences"),
        ({"gradient": lambda g, y, x: None}, "differs from finite differences"),
        ({"shape": lambda x: ((x.dims[0], 1), x.dtype)}, "on numpy, .*gave shape"),
        ({"torch": lambda x: x.sinh()[:, :1]}, "on torch, .*gave shape"),
        ({"torch": lambda x: x.sinh() + 1e-7}, "torch differs from numpy"),
        ({"torch": lambda x: x.sinh().double()}, "on torch, .*dtype float64"),
        ({"torch": lambda x: x.sinh() + (x.element_size() == 4)}, "in float32, torch differs"),
    ],
)
def test_check_layer_finds_a_planted_fault(planted, message):
    check_layer(sinh_layer(), (None, 4), backends=QUICK)
    with pytest.raises(AssertionError, match=message):
        check_layer(sinh_layer(**planted), (None, 4), backends=QUICK)


def test_check_layer_finds_wrong_values():
    with pytest.raises(AssertionError, match="not the expected one"):
        check_layer(Amplify(), (None, 4), lambda x, p: x, QUICK)


def test_check_layer_finds_a_fault_that_only_a_training_update_has():
    double = ops.custom("double", {"numpy": lambda x: x * 2, "torch": lambda x: x * 3})

    class Counting(nn.Layer):
        def build(self, x):
            self.update(self.state("n", (), 1), double)
            return x

    with pytest.raises(AssertionError, match=r"torch differs from numpy \(training=True\)"):
        check_layer(Counting(), (None, 4), backends=QUICK)


def test_check_layer_finds_what_a_file_cannot_hold():
    (layer := GridFromSetup()).rows[0][0].activation = "tanh"
    with pytest.raises(AssertionError, match="after saving and loading"):
        check_layer(layer, (None, 4), backends=["numpy"])


def test_check_layer_finds_parameters_that_are_not_shared():
    class Growing(nn.Layer):
        def build(self, x):
            return x * self.parameter(f"gain{len(self.get_parameters_to_train())}", ())

    with pytest.raises(AssertionError, match="a second call makes new variables"):
        check_layer(Growing(), (None, 4), backends=["numpy"])


def test_check_layer_can_leave_out_gradients_and_numpy():
    class StraightThrough(nn.Layer):
        def build(self, x):
            return x + ops.stop_gradient(ops.sign(x) - x)

    check_layer(StraightThrough(), (None, 4), backends=["torch"], gradients=False)
    with pytest.raises(AssertionError, match="finite differences"):
        check_layer(StraightThrough(), (None, 4), backends=["torch"])


@pytest.mark.parametrize("slots", [lambda: nn.Stored("weight", np.transpose), lambda: "weight"])
def test_a_mistaken_layout_says_what_it_takes(slots):
    with pytest.raises(nn.errors.ConfigError, match="Stored"):
        nn.Layout({"matrix": slots()})
