"""New heads, LoRA, adapters and int8."""

import numpy as np
import onnxruntime
import pytest

import nnwrap as nn
from nnwrap.cli import main
from nnwrap.errors import ConfigError, FileError
from tests.hub.checkpoints import inputs_for, publish, reference

TEXT_MODEL = """
data: {target: label, features: {review: Text}}
layers:
  - Pretrained: {name: base, head: classifier, n_labels: {n_outputs}}
train:
  lora: {rank: 2}
  optimizer: {Adam: {learning_rate: 0.01}}
  epochs: 12
  validation_split: 0.2
"""
IMAGE_MODEL = """
data: {target: label}
layers:
  - RandomFlip
  - Pretrained: {scope: backbone, name: base, head: false}
  - GlobalAveragePool
  - Dense: {n_nodes: {n_outputs}}
train:
  optimizer: {Adam: {learning_rate: 0.03, groups: [{match: backbone, learning_rate: 0.001}]}}
  epochs: 25
"""
OWN_MODEL = """
input: {shape: [null, null], dtype: int64}
layers:
  - Embedding: {scope: tokens, n_tokens: 30, size: 32}
  - MultiHeadAttention: {scope: attention, n_heads: 2, causal: {causal}}
  - Conv1D: {scope: conv, n_filters: 32, filter_size: 2, padding: causal}
  - Dense: {scope: output, n_nodes: 30, transposed: true, parameters: {weight: tokens/weight}}
train: {cost: SoftmaxCrossEntropy, optimizer: {Adam: {learning_rate: 0.01}}}
"""


def close(actual, expected, share=1e-4):
    np.testing.assert_allclose(actual, expected, atol=share * np.abs(expected).max())


def test_lora_learns_a_csv_and_exports_for_transformers(tmp_path, model_file, rng):
    import transformers

    publish(tmp_path / "base", "DistilBertForMaskedLM", dropout=0.0, attention_dropout=0.0)
    kinds = rng.choice(["good", "bad", "fine"], 150)
    texts = [" ".join([*rng.choice(["the", "film", "was"], rng.integers(3)), kind]) for kind in kinds]
    rows = "".join(f"{text},{kind}!\n" for text, kind in zip(texts, kinds, strict=True))
    (tmp_path / "data.csv").write_text("review,label\n" + rows)
    paths = {name: str(tmp_path / name) for name in ("data.csv", "net.h5", "folder", "adapter.h5", "base")}
    train = ["train", str(model_file(TEXT_MODEL)), "--data", paths["data.csv"], "--out", paths["net.h5"]]
    assert not main([*train, "--backend", "torch", "--seed", "0", "--quiet"])
    net = nn.load(paths["net.h5"], "numpy")
    assert net.history["val_accuracy"][-1] > 0.9
    trained = {variable.name for variable in net.get_parameters_to_train()}
    assert len(trained) == 12 and all("_lora_" in name or "/head/" in name for name in trained)
    assert not [name for name in net.snapshot().optimizer if "tokens" in name]

    assert not main(["export", paths["net.h5"], "--pretrained", "--out", paths["folder"]])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(paths["folder"])
    ids = transformers.AutoTokenizer.from_pretrained(paths["folder"])(
        texts[:9], padding=True, return_token_type_ids=False
    )
    close(reference(model, ids), net.predict(texts[:9]))
    assert list(model.config.id2label.values()) == net.labels == ["bad!", "fine!", "good!"]

    net.save_adapter(paths["adapter.h5"])
    assert nn.read_metadata(paths["adapter.h5"])["parameters"].keys() == trained
    close(nn.pretrained(paths["base"], "numpy", adapter=paths["adapter.h5"]).predict(texts), net.predict(texts))
    with pytest.raises(FileError, match="another base"):
        nn.pretrained(paths["folder"], "numpy", adapter=paths["adapter.h5"])
    with pytest.raises(FileError, match="whole model"):
        net.save_adapter(paths["net.h5"])
    assert net.encoding.features["review"].max_length == 40
    exact = net.predict(texts)
    net.quantize("int8", rounds_inputs=False)
    assert {variable.name for variable in net.get_parameters_to_train()} == trained
    close(net.predict(texts), exact, 0.1)
    with pytest.raises(FileError, match="adapter without its base"):
        nn.load(paths["adapter.h5"])


def test_a_resnet_learns_a_folder_with_the_publishers_preprocessing(tmp_path, model_file, rng):
    import PIL.Image

    publish(tmp_path / "base", "ResNetForImageClassification")
    for i in range(24):
        (folder := tmp_path / "images" / ("red", "blue")[i % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 120, (20, 17, 3)) + np.roll([130, 0, 0], 2 * (i % 2))
        PIL.Image.fromarray(pixels.astype("uint8")).save(folder / f"{i}.png")
    net = nn.load(model_file(IMAGE_MODEL), "torch", seed=0, data=tmp_path / "images", verbose=False)
    paths = sorted((tmp_path / "images").glob("*/*.png"))
    hidden = nn.pretrained(tmp_path / "base", "numpy", head=False).predict(paths)
    close(net.predict(paths, outputs="backbone/hidden"), hidden.transpose(0, 2, 3, 1))
    assert net.fit(tmp_path / "images", verbose=False)["accuracy"][-1] == 1


def test_lora_is_a_change_of_low_rank_that_merges(backend, model_file, rng, tmp_path):
    net, x = nn.load(model_file(OWN_MODEL), backend, 0, {"causal": True}), rng.integers(0, 30, (4, 6))
    base, twin = net.get_parameters(), nn.load(model_file(OWN_MODEL), "numpy", 0, {"causal": True})
    net.configure(lora={"rank": 2, "alpha": 6, "weights": ["tokens", "*/value/weight", "conv"]})
    losses = [net.train_step(x, x) for _ in range(4)]
    assert losses[0] == pytest.approx(twin.evaluate(x, x)["loss"], rel=1e-5) and losses[-1] < losses[0]
    found, y = net.get_parameters(), net.predict(x)
    assert all(np.array_equal(found[name], base[name]) for name in base) and len(found) == len(base) + 6
    net.save_adapter(tmp_path / "adapter.h5")
    twin.load_adapter(tmp_path / "adapter.h5")
    close(twin.predict(x), y)
    net.merge_lora()
    for name, merged in net.get_parameters().items():
        change = 3 * found[f"{name}_lora_a"] @ found[f"{name}_lora_b"] if f"{name}_lora_a" in found else 0 * merged
        close(merged, base[name] + change.reshape(merged.shape))
    twin.merge_lora()
    close(twin.predict(x), y)
    assert len(net.get_parameters_to_train()) == len(base)
    with pytest.raises(ConfigError, match="match no matrix"):
        net.configure(lora={"weights": "*/bias"})


@pytest.mark.parametrize("causal", [False, True])
def test_int8_is_saved_exported_and_the_same_everywhere(causal, model_file, rng, tmp_path):
    net, x = nn.load(model_file(OWN_MODEL), "numpy", 0, {"causal": causal}), rng.integers(0, 30, (2, 5))
    exact = net.predict(x)
    net.save(tmp_path / "net.h5")
    assert not main(["quantize", str(tmp_path / "net.h5"), "--out", str(tmp_path / "small.h5")])
    small = nn.load(tmp_path / "small.h5", "numpy")
    assert sum(array.dtype == np.int8 for array in small.get_parameters().values()) == 5
    close(y := small.predict(x), exact, 0.05)
    for backend in (*nn.settings.BACKENDS, "onnxruntime"):
        close(nn.load(tmp_path / "small.h5", backend).predict(x), y, 0.01)
    small.export(tmp_path / "small.onnx")
    assert b"MatMulInteger" in (tmp_path / "small.onnx").read_bytes()
    close(onnxruntime.InferenceSession(tmp_path / "small.onnx").run(None, {"input": x})[0], y, 0.01)
    small.configure(lora={"rank": 4, "weights": "*/weight"})
    losses = [small.train_step(x, x) for _ in range(5)]
    assert losses[-1] < losses[0]


def test_a_new_head_in_python(tmp_path, rng):
    model, inputs = publish(tmp_path / "base", "BertModel"), inputs_for("Bert", rng)
    net = nn.pretrained(tmp_path / "base", "numpy", head="classifier", n_labels=3, lora={}, cost="SoftmaxCrossEntropy")
    close(net.get_parameters()["head/pooler/weight"], model.pooler.dense.weight.detach().numpy().T)
    close(net.predict(inputs, outputs="hidden")[0], reference(model, inputs)[0])
    texts, y = ["good", "the film was bad", "fine"], np.arange(3)
    before = net.evaluate(texts, y)["loss"]
    net.fit(texts, y, epochs=10, verbose=False)
    assert net.evaluate(texts, y)["loss"] < before
    ids = inputs["input_ids"]
    assert np.array_equal(net.predict(ids), net.predict(ids)) and net.train_step(ids, y) != net.train_step(ids, y)


def test_half_precision_weights_give_float32_results(tmp_path, rng):
    model, ids = publish(tmp_path, "LlamaForCausalLM"), rng.integers(3, 60, (2, 5))
    net = nn.pretrained(tmp_path, "torch", dtype="bfloat16")
    assert net.get_parameters()["tokens/weight"].dtype.name == "bfloat16" and net.predict(ids).dtype == np.float32
    close(net.predict(ids), reference(model, {"input_ids": ids}), 0.05)
    assert net.generate(ids[0], max_new_tokens=1) == [net.predict(ids)[0, -1].argmax()]


def test_an_exported_decoder_classifier_can_be_padded(tmp_path):
    import transformers

    publish(tmp_path / "base", "GPT2LMHeadModel", pad_token_id=None)
    words = {"a": 0, "b": 1, "<|endoftext|>": 2, "\u0120": 3}
    transformers.GPT2Tokenizer(vocab=words, merges=[]).save_pretrained(tmp_path / "base")
    net, texts = nn.pretrained(tmp_path / "base", "numpy", head="classifier", n_labels=3), ["b", "ab ba"]
    net.export_pretrained(tmp_path / "out")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts, padding=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    close(net.predict(texts), reference(model, inputs))
