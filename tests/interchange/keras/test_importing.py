"""Files that Keras wrote: they must predict as Keras does, or be refused by name. Damaged ones must be refused too."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import nnwrap as nn
from nnwrap.cli import main
from nnwrap.errors import FileError
from nnwrap.graph import nested
from nnwrap.interchange import from_keras, keras_converter
from nnwrap.interchange.keras import layer as table
from tests.helpers import close
from tests.interchange.helpers import exported
from tests.interchange.keras import originals

pytestmark = pytest.mark.filterwarnings("ignore:(?s).* is imported, but")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each case as Keras saved it, with what Keras computed."""
    path = tmp_path_factory.mktemp("keras")
    environment = os.environ | {"KERAS_BACKEND": "numpy", "KERAS_HOME": str(path)}
    subprocess.run([sys.executable, originals.__file__, path], env=environment, check=True)
    return path


def recorded(folder, name, prefix):
    """The arrays of a case whose names start so, bare if there is one."""
    with np.load(folder / f"{name}.npz") as arrays:
        found = [arrays[key] for key in arrays if key.startswith(prefix)]
    return found[0] if len(found) == 1 else found


def network(imported):
    net = nn.Network(imported.model, backend="numpy", seed=0, **imported.train)
    net.set_parameters(imported.parameters)
    return net


@pytest.fixture
def edited(folder, tmp_path):
    """Writes a copy of a case in which functions have changed the config or the weights, or with other members."""

    def write(name, config=None, weights=None, members=None, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(folder / f"{name}.keras") as source:
            contents = {member: source.read(member) for member in source.namelist()}
        if config:
            config(parsed := json.loads(contents["config.json"]))
            contents["config.json"] = json.dumps(parsed)
        if weights:
            with h5py.File(stream := io.BytesIO(contents["model.weights.h5"]), "r+") as file:
                weights(file)
            contents["model.weights.h5"] = stream.getvalue()
        with zipfile.ZipFile(path := tmp_path / "edited.keras", "w", compression) as target:
            for member, data in (contents | (members or {})).items():
                if data is not None:
                    target.writestr(member, data)
        return path

    return write


def entry(config, name):
    return next(each for each in config["config"]["layers"] if each["config"]["name"] == name)


def with_options(layer, **options):
    return lambda config: entry(config, layer)["config"].update(options)


def written_by(version):
    return {"metadata.json": json.dumps({"keras_version": version})}


# What is imported


@pytest.mark.parametrize("name", [name for name in originals.CASES if name not in ("unsupported", "custom")])
def test_it_predicts_as_keras_does(name, folder):
    actual = nested.paths(nn.load(folder / f"{name}.keras", "numpy").predict(recorded(folder, name, "x")))
    expected = dict(zip(actual, nested.leaves(recorded(folder, name, "y")), strict=True))
    close(actual, expected, 1e-5)
    assert [y.dtype for y in actual.values()] == [y.dtype for y in expected.values()]


def test_the_command_needs_no_framework(folder, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['keras', 'tensorflow', 'jax', 'torch']))\n"
        "from nnwrap.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    words = ["import", folder / "classifier.keras", "--out", tmp_path / "model.h5"]
    root = Path(nn.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=root, capture_output=True, text=True, check=True)
    assert "imported 10 layers" in done.stdout and "--logits" in done.stdout
    net, x = nn.load(tmp_path / "model.h5", "numpy"), recorded(folder, "classifier", "x")
    close(net.predict(x), recorded(folder, "classifier", "y"), 1e-5)
    close(exported(net, tmp_path).run(None, {"input_layer": x})[0], recorded(folder, "classifier", "y"), 1e-5)


def test_the_settings_of_the_process_change_nothing(folder):
    nn.set_conv_format("NCHW")
    nn.set_dtype("float64")
    y = nn.load(folder / "classifier.keras", "numpy").predict(recorded(folder, "classifier", "x"))
    close(y, recorded(folder, "classifier", "y"), 1e-5)
    assert y.dtype == np.float32


def test_a_folder_and_a_compressed_copy_load_too(folder, edited, tmp_path):
    with zipfile.ZipFile(folder / "two_heads.keras") as archive:
        archive.extractall(tmp_path / "unzipped")
    expected = from_keras(folder / "two_heads.keras").parameters
    for path in (tmp_path / "unzipped", edited("two_heads", compression=zipfile.ZIP_DEFLATED)):
        close(nn.load(path, "numpy").get_parameters(), expected, 0)


def test_shared_layers_stay_shared_and_frozen_ones_frozen(folder, tmp_path):
    nn.load(folder / "nested.keras", "numpy").save(tmp_path / "model.h5")
    net = nn.load(tmp_path / "model.h5", "numpy", cost={"second": "MSE"})
    before, x = net.get_parameters(), recorded(folder, "nested", "x")
    assert [name for name in before if name.endswith("shared/weight")] == ["pair/shared/weight"]
    losses = [net.train_step(x, np.ones((3, 3)))]
    unchanged = {name for name, value in net.get_parameters().items() if np.array_equal(value, before[name])}
    # The tower is called with training=False, so it drops nothing and keeps its statistics.
    assert unchanged == {
        "pair/own/weight",
        "pair/own/bias",
        *(f"tower/batch_normalization/{s}" for s in ("mean", "var")),
    }
    net.set_parameters(before)
    close(losses, [net.evaluate(x, np.ones((3, 3)))["loss"]], 1e-6)


def test_a_stateful_layer_carries_its_state(folder):
    net, x = nn.load(folder / "stateful.keras", "numpy"), recorded(folder, "stateful", "x")
    close([net.predict(x), net.predict(x)], [recorded(folder, "stateful", key) for key in ("y", "again")], 1e-5)


def test_noise_in_training_has_the_right_shape_and_spread(folder, rng):
    net, x = nn.load(folder / "vectors.keras", "numpy", seed=0), rng.normal(size=(4000, 3, 4)).astype("float32")
    names = ("dropout", "gaussian_dropout", "alpha_dropout")
    y = net.session.run({name: net.model.output[name] for name in names}, {net.model.input: x}, training=True)
    kept = y["dropout"] != 0
    assert (kept == kept[:, :1]).all() and abs(kept.mean() - 0.7) < 0.02
    close([(y["gaussian_dropout"] / x).std(), y["alpha_dropout"].mean(), y["alpha_dropout"].std()], [0.5, 0, 1], 0.02)
    assert abs(np.unique(y["alpha_dropout"], return_counts=True)[1].max() / x.size - 0.2) < 0.02


def test_masks_follow_the_version_that_wrote_the_file(folder, edited):
    """Before 3.16 a Bidirectional passed its mask on, so padding changed nothing."""
    padded = np.array([[2, 6, 0, 0, 0], [0, 2, 0, 0, 6]])
    old, new = (from_keras(edited("text", members=written_by(version))) for version in ("3.15.1", "3.16.0"))
    close(*network(old).predict(padded), 1e-6)
    assert not np.allclose(*network(new).predict(padded), atol=1e-3)
    assert [any("do not see the mask" in note for note in each.notes) for each in (old, new)] == [False, True]
    with pytest.raises(FileError, match=r"add \(Add\): an input has a mask, .* Keras 3.4 and later"):
        from_keras(edited("masked", members=written_by("3.3.3")))


def test_a_custom_layer_brings_its_converter_and_its_layout(folder, monkeypatch):
    monkeypatch.setattr(table, "_converters", dict(table._converters))
    monkeypatch.setattr(nn.registry, "_custom", dict(nn.registry._custom))
    with pytest.raises(FileError, match=r"gain \(shop>Gain\): this custom class has no converter"):
        from_keras(folder / "custom.keras")

    class Gain(nn.Layer):
        power: int

        def build(self, x):
            return x * self.parameter("gain", x.shape[-1:]) ** self.power

    keras_converter("shop>Gain")(lambda layer: layer.add(Gain(1)))
    with pytest.raises(FileError, match="power=2 is not supported"):
        from_keras(folder / "custom.keras")
    keras_converter("shop>Gain")(lambda layer: layer.add(Gain(layer.option("power", int))))
    with pytest.raises(FileError, match=r"keras_layout must give an nn\.Layout"):
        from_keras(folder / "custom.keras")
    Gain.keras_layout = lambda self: nn.Layout({"gain": nn.Stored("vars/0", convert=np.ravel)})
    y = nn.load(folder / "custom.keras", "numpy").predict(recorded(folder, "custom", "x"))
    close(y, recorded(folder, "custom", "y"), 1e-5)


def test_a_recurrent_layer_in_both_directions_has_the_layout_of_a_bidirectional(folder, monkeypatch):
    def convert(layer):
        layer.ignore("merge_mode", "layer", "backward_layer")
        gru = layer.add(nn.layers.GRU(3, return_sequences=True, direction="both"))
        return lambda x, mask: gru(x, mask)

    monkeypatch.setattr(table, "_converters", dict(table._converters))
    keras_converter("keras.layers.Bidirectional")(convert)
    y = nn.load(folder / "text.keras", "numpy").predict(recorded(folder, "text", "x"))
    close(y, recorded(folder, "text", "y"), 1e-5)


# The settings of compile


@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("classifier", {"loss": "loss", "accuracy": "accuracy"}),
        ("two_heads", {"loss": "loss", "size_mae": "size_mae", "size_rmse": "size_root", "tags_accuracy": "tags_acc"}),
    ],
)
def test_it_evaluates_as_keras_does_and_trains(name, results, folder):
    net = network(from_keras(folder / f"{name}.keras", logits=True))
    x, y = (recorded(folder, name, prefix) for prefix in ("x", "target"))
    actual = net.evaluate(x, y)
    expected = {own: recorded(folder, name, f"result_{theirs}") for own, theirs in results.items()}
    close({own: actual[own] for own in results}, expected, 1e-5)
    assert net.fit(x, y, epochs=20, verbose=False)["loss"][-1] < actual["loss"]


def test_what_is_carried_over_and_what_is_left(folder):
    classifier, heads, text = (from_keras(folder / f"{name}.keras") for name in ("classifier", "two_heads", "text"))
    optimizer = {"learning_rate": 0.002, "decay": 0.9, "momentum": 0, "epsilon": 1e-7, "clip_norm": 2}
    assert classifier.train == {"metrics": ["Accuracy"], "optimizer": {"RMSProp": optimizer}}
    assert "head/activation" in [layer.scope for layer in classifier.model.nodes] and "logits=True" in str(classifier)
    [constraint] = classifier.model["head"].constraints["weight"]
    assert (type(constraint), constraint.max_value, constraint.axis) == (nn.constraints.MaxNorm, 3, 0)
    assert heads.train["optimizer"] == {"SGD": {"learning_rate": 0.1, "momentum": 0.9, "nesterov": True}}
    assert sum("a metric is left out" in note for note in heads.notes) == 1
    assert text.train == {} and 'The nearest is {"Adam": {"learning_rate": 0.001' in str(text) and "auc" in str(text)
    with pytest.warns(UserWarning, match="the optimizer is left out"):
        nn.load(folder / "text.keras", "numpy")


@pytest.mark.parametrize(
    ("change", "key", "reason"),
    [
        (lambda c: c["loss"][0]["config"].update(reduction="sum"), "cost", "reduction"),
        (lambda c: c["loss"][1]["config"].update(from_logits=False), "cost", "probabilities"),
        (lambda c: c.update(loss=["mse", "hinge"]), "cost", "hinge"),
        (lambda c: c["loss"][0].update(module="mine"), "cost", "custom class"),
        (lambda c: c["optimizer"]["config"].update(weight_decay=0.1), "optimizer", "weight_decay=0.1"),
        (lambda c: c["optimizer"]["config"].update(learning_rate={}), "optimizer", "schedule"),
        (lambda c: c.update(metrics={"other": ["mae"]}), "metrics", "names of outputs"),
    ],
)
def test_a_setting_that_would_differ_is_left_out(change, key, reason, edited):
    imported = from_keras(edited("two_heads", lambda config: change(config["compile_config"])))
    assert imported.train.keys() == {"cost", "optimizer", "metrics"} - {key}
    assert any("left out" in note and reason in note for note in imported.notes)


# What is refused


def test_one_error_names_every_layer_and_option(folder, tmp_path, capsys):
    assert main(["import", str(folder / "unsupported.keras"), "--out", str(tmp_path / "model.h5")]) != 0
    message = capsys.readouterr().err
    for words in (
        "double (Lambda): it holds Python code, which is never run",
        "dense (Dense): activation='sparsemax'",
        "dense (Dense): activity_regularizer=",
        "dense (Dense): lora_rank=2",
        "local (MultiHeadAttention): sliding_window=3",
        "luong (Attention): this class is not supported",
        "(keras.ops.Arctan): this class is not supported",
        "product (Multiply): an input has a mask",
    ):
        assert words in message
    assert not list(tmp_path.iterdir())


def test_the_command_refuses_arguments_of_the_other_kind(folder, model_file, tmp_path, capsys):
    model, keras_file = str(model_file("{input: [null, 2], layers: [ReLU]}")), str(folder / "text.keras")
    for words, message in {
        (keras_file, "--skip", "head"): "leave out --skip",
        (model,): "name the weights",
        (model, "--partial", keras_file): "holds its own model",
        (model, "weights.safetensors", "--logits"): "--logits is for a Keras model",
    }.items():
        assert main(["import", *words, "--out", str(tmp_path / "out.h5")]) != 0
        assert message in capsys.readouterr().err


def _first_input(config, name):
    return entry(config, name)["inbound_nodes"][0]["args"][0]["config"]


def _calls_without_end(config):
    """Thirty models within each other, each of which calls the next twice."""
    inner = entry(config, "size")
    for _ in range(30):
        tensors = [{"class_name": "__keras_tensor__", "config": {"keras_history": [name, 0, 0]}} for name in "xm"]
        calls = [{"args": [tensor], "kwargs": {}} for tensor in tensors]
        layers = [entry(config, "x"), inner | {"name": "m", "inbound_nodes": calls}]
        last = 1 + (inner["class_name"] == "Functional")
        inner = config | {"config": {"layers": layers, "input_layers": ["x", 0, 0], "output_layers": ["m", last, 0]}}
    config.update(json.loads(json.dumps(inner).replace('"units": 2', '"units": 4')))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_options("size", brand_new=None), r"size \(Dense\): brand_new=None is not supported"),
        (with_options("size", units="many"), "units must be a whole number"),
        (with_options("size", units=2**39), r"shape \(4, 549755813888\), which does not fit"),
        (with_options("size", use_bias=False), "no layer takes the weights layers/dense/vars/1"),
        (with_options("size", dtype="int8_from_float32"), "the dtype 'int8_from_float32'"),
        (with_options("tags", dtype="float64"), "its dtype is float64, but"),
        (with_options("size", activation={"class_name": "__lambda__", "config": {"value": "code"}}), "__lambda__"),
        (with_options("size", activation={"module": "os", "class_name": "function", "config": "relu"}), "activation="),
        (with_options("size", kernel_constraint={"class_name": "Mine", "config": {}}), "kernel_constraint='Mine'"),
        (with_options("x", sparse=True), "sparse=True"),
        (lambda c: entry(c, "size").update(module="mine"), "this custom class has no converter"),
        (lambda c: entry(c, "size").update(class_name="\x1b[2J"), r"\?\[2J"),
        (lambda c: c.update(module="mine", registered_name="Net"), "the class 'Net', whose computation is Python code"),
        (lambda c: entry(c, "size")["inbound_nodes"][0]["kwargs"].update(gain=2), "the call argument gain"),
        (lambda c: _first_input(c, "size").update(keras_history=["size", 0, 0]), "its own output"),
        (lambda c: _first_input(c, "size").update(keras_history=["x", 3, 0]), "call 3 of the layer 'x'"),
        (lambda c: _first_input(c, "size").update(shape=[None, 5]), r"in Keras \(None, 5\)"),
        (lambda c: c["config"].update(layers=7), "layers must be a list"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message, edited):
    with pytest.raises(FileError, match=message):
        from_keras(edited("two_heads", change))


def test_calls_that_multiply_without_end_are_refused(edited, monkeypatch):
    monkeypatch.setattr("nnwrap.layers.blocks.MOST_LAYERS", 200)
    with pytest.raises(FileError, match="the limit is 200"):
        from_keras(edited("two_heads", _calls_without_end))


KERNEL = "layers/dense/vars/0"


def _replaced(value=None, **options):
    def change(file):
        del file[KERNEL]
        if options:
            file.create_dataset(KERNEL, **options)
        elif value is not None:
            file[KERNEL] = value

    return {"weights": change}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_replaced(), "the file lacks its weight"),
        (_replaced(np.ones((2, 4))), "does not fit"),
        (_replaced(np.full((4, 2), np.nan)), "NaN or infinity"),
        (_replaced(h5py.ExternalLink("other.h5", "w")), r"edited.keras: model.weights.h5: .* is a link"),
        (_replaced(shape=(4, 2), dtype="f4", external=[("other.bin", 0, 32)]), "keeps its data in other files"),
        (_replaced(shape=(2**20, 2**20), dtype="f4"), "declares more data than the file holds"),
        ({"members": {"model.weights.h5": b"\x89HDF\r\n\x1a\n"}}, "damaged"),
        ({"members": {"config.json": None}}, "it has no config.json"),
        ({"members": {"config.json": "{"}}, "not valid JSON"),
        ({"members": {"config.json": "[" * 100_000}}, "not valid JSON"),
        ({"members": {"config.json": '{"a":' * 150 + "1" + "}" * 150}}, "nested more than 100 deep"),
        ({"members": written_by("2.15.0")}, "Keras 2.15 wrote this file"),
        ({"compression": zipfile.ZIP_BZIP2}, "other than deflate"),
    ],
)
def test_a_damaged_or_unsafe_file_is_refused(damage, message, edited):
    with pytest.raises(FileError, match=message):
        from_keras(edited("two_heads", **damage))


def test_a_file_that_would_unpack_to_too_much_is_refused(edited, monkeypatch):
    monkeypatch.setattr("nnwrap.interchange.keras.archive.MOST_JSON_BYTES", 2**16)
    zeros = {"data": np.zeros(2**22, "f4"), "compression": "gzip", "chunks": (2**20,)}
    for bomb, message in (
        ({"members": {"config.json": bytes(2**17)}}, "config.json would unpack"),
        ({"members": {"model.weights.h5": bytes(2**22)}}, "model.weights.h5 would unpack"),
        (_replaced(**zeros), "more than 100 times the size of the file"),
    ):
        with pytest.raises(FileError, match=message):
            from_keras(edited("two_heads", compression=zipfile.ZIP_DEFLATED, **bomb))


def test_other_files_are_named(folder, tmp_path):
    whole, path = (folder / "two_heads.keras").read_bytes(), tmp_path / "model.keras"
    for data, message in {
        whole[:-100]: "the zip archive is damaged",
        whole.replace(b"units", b"unitz"): "Bad CRC",
        b"": "an empty file",
    }.items():
        path.write_bytes(data)
        with pytest.raises(FileError, match=message):
            nn.load(path)
    with h5py.File(legacy := tmp_path / "old.h5", "w") as file:
        file.attrs["keras_version"] = "2.4.0"
    with pytest.raises(FileError, match=r"legacy HDF5 format.*model\.save"):
        from_keras(legacy)
    with pytest.raises(FileError, match=r"a Keras HDF5 file.*\.keras format"):
        nn.load(legacy)
