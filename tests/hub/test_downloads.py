"""One published checkpoint of each family, and each kind of head, against transformers. `make test-downloads`."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from sklearn.datasets import load_sample_images

import nnwrap as nn
from nnwrap.cli import main
from tests.hub.checkpoints import reference

pytestmark = pytest.mark.download
RUNNERS = [*nn.settings.BACKENDS, "onnxruntime"]
TEXTS = ["Ada Lovelace wrote the first program in London, in 1843.", "Çà et là!", "translate English to German: Hello"]
PASSAGE = (
    "The river rises in the hills to the north of the town and flows south through farmland for about sixty miles. "
    "In the nineteenth century it drove several mills, of which two still stand. A canal was cut beside it in 1820, "
    "but the railway took most of its trade within thirty years. Today the towpath is popular with walkers, and the "
    "old warehouses have been turned into flats, shops and a small museum of local history."
)


def published(name):
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    return getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32).eval()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "dslim/bert-base-NER",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_text(name, backend):
    import transformers

    net, model, tokenizer = (
        nn.pretrained(name, backend),
        published(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    inputs, ids = net.encode(TEXTS), tokenizer(TEXTS)["input_ids"]
    real = inputs["attention_mask"] > 0
    assert [row[mask].tolist() for row, mask in zip(inputs["input_ids"], real, strict=True)] == ids
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if "t5" in name else {}
    actual, expected = net.predict(inputs), reference(model, inputs)
    close(*((actual[real], expected[real]) if actual.ndim == 3 else (actual, expected)))
    if model.can_generate():
        rows = [model.generate(torch.tensor([row]), max_new_tokens=12, do_sample=False)[0].tolist() for row in ids]
        new = [row[1 if "t5" in name else len(prompt) :] for row, prompt in zip(rows, ids, strict=True)]
        assert net.generate(ids, max_new_tokens=12) == new
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "Name a river."}]
        assert (
            net.tokenizer.chat(messages)
            == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )


@pytest.mark.parametrize(
    ("name", "processor"),
    [("google/vit-base-patch16-224", "ViT"), ("facebook/dinov2-small", "Bit"), ("microsoft/resnet-50", "ConvNext")],
)
def test_images(name, processor, backend):
    import transformers

    paths = load_sample_images().filenames
    prepare = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(name)
    inputs = {"pixel_values": np.array(prepare(list(map(PIL.Image.open, paths)))["pixel_values"])}
    close(nn.pretrained(name, backend).predict(paths), reference(published(name), inputs))


def test_timm(backend, rng):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from tests.interchange.references import ResNet18

    name, twin, x = "timm/resnet18.a1_in1k", ResNet18().eval(), rng.normal(size=(2, 3, 96, 80)).astype("float32")
    twin.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    close(nn.pretrained(name, backend).predict(x), twin(torch.from_numpy(x)).detach().numpy())


def test_whisper(backend):
    import transformers

    name, seconds = "openai/whisper-tiny", np.arange(48000) / 16000
    sounds = [0.3 * np.sin(2 * np.pi * hertz * seconds * (1 + seconds)) for hertz in (100, 440)]
    net, model = nn.pretrained(name, backend), published(name)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=16000)["input_features"]
    close(net.encode(sounds)["input_features"], np.array(features))
    inputs = {"input_features": np.array(features), "decoder_input_ids": np.array([[50258, 50259, 50359]] * 2)}
    close(net.predict(inputs), reference(model, inputs))
    expected = [model.generate(torch.tensor(x)[None], max_new_tokens=8)[0].tolist() for x in inputs["input_features"]]
    found = net.generate(inputs["input_features"], max_new_tokens=8)
    assert [[i for i in row if i != 50257] for row in found] == [row[:8] for row in expected]


@pytest.mark.parametrize("backend", RUNNERS)
def test_int8_keeps_embeddings(backend):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", TEXTS + PASSAGE.split(". ")
    net = nn.pretrained(name, backend)
    inputs, exact = net.encode(texts), net.predict(texts)
    pooled = (reference(published(name), inputs) * inputs["attention_mask"][..., None]).sum(1)
    close(exact, pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    net.quantize("int8")
    print(f"least cosine: {(cosine := (net.predict(texts) * exact).sum(1).min()):.4f}")
    assert cosine >= 0.99


@pytest.mark.parametrize("backend", RUNNERS)
def test_int8_keeps_perplexity(backend):
    net = nn.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", backend, cost="SoftmaxCrossEntropy")
    ids = np.array([net.tokenizer.encode(PASSAGE)])
    exact = net.evaluate(ids[:, :-1], ids[:, 1:])["loss"]
    net.quantize("int8")
    print(f"perplexity ratio: {(ratio := np.exp(net.evaluate(ids[:, :-1], ids[:, 1:])['loss'] - exact)):.4f}")
    assert ratio < 1.03


def accuracy_of_example(name, train, test, capsys):
    """From its YAML file and two commands."""
    model, out = Path(__file__).parents[2] / "examples" / name / "pretrained.yaml", train.with_name("net.h5")
    assert not main(["train", str(model), "--data", str(train), "--out", str(out), "--backend", "torch", "--seed", "0"])
    capsys.readouterr()
    assert not main(["evaluate", str(out), "--data", str(test), "--backend", "torch", "--json"])
    accuracy = json.loads(capsys.readouterr().out)["accuracy"]
    print(f"{name}: accuracy {accuracy:.1%}")
    return accuracy


def test_distilbert_with_lora_learns_a_csv(tmp_path, capsys):
    from examples.text.run import write_tables

    for name, rows in zip(("train", "test"), write_tables(tmp_path), strict=True):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    assert accuracy_of_example("text", tmp_path / "train.csv", tmp_path / "test.csv", capsys) > 0.5


def test_resnet_learns_a_folder(tmp_path, capsys):
    from examples.image_folder.run import NAMES, mnist_data, write_images

    images, digits = mnist_data()
    is_test = np.arange(len(digits)) % 5 == 0
    for name, rows in (("train", ~is_test), ("test", is_test)):
        write_images(tmp_path / name, images[rows], NAMES[digits[rows]])
    assert accuracy_of_example("image_folder", tmp_path / "train", tmp_path / "test", capsys) > 0.9
