"""The examples of published models: with weights made on the spot, and (`-m download`) with the published ones."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import nnwrap as nn
from examples.gpt2 import run as gpt2
from examples.minilm import run as minilm
from examples.resnet18 import run as resnet18
from tests.interchange import references
from tests.interchange.helpers import assert_close, exported


def resnet_logits(weights, x):
    twin = references.ResNet18().eval()
    twin.load_state_dict(load_file(weights))
    return twin(torch.from_numpy(x).permute(0, 3, 1, 2)).detach().numpy()


def largest_gap(label, actual, expected):
    assert actual.shape == expected.shape
    print(f"{label}: {(gap := np.abs(actual - expected).max()):.1e}")
    return gap


def test_resnet18_matches_pytorch_and_fine_tunes(rng, tmp_path):
    torch.manual_seed(0)
    twin, weights = references.ResNet18(), tmp_path / "weights.safetensors"
    twin(torch.randn(4, 3, 32, 32))  # moves the stored statistics
    save_file(twin.state_dict(), weights)
    x = rng.normal(size=(2, 40, 33, 3)).astype("float32")
    net, expected = resnet18.pretrained(weights), resnet_logits(weights, x)
    assert_close(net.predict(x), expected, 1e-4)
    assert_close(exported(net, tmp_path).run(None, {"input": x})[0], expected, 1e-4)

    before, after = net.get_parameters(), resnet18.fine_tuned(weights, *resnet18.digits(2), epochs=1).get_parameters()
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert changed == [name for name in before if name.startswith(("layer3", "layer4", "fc"))]
    assert after["fc/weight"].shape == (512, 10)


def test_minilm_gives_a_sentence_the_same_unit_vector_with_padding_and_without(rng):
    net = nn.load(minilm.MODEL, backend="numpy", settings={"n_tokens": 9, "width": 8, "hidden": 8, "n_heads": 2})
    ids, mask = rng.integers(9, size=(1, 7)), np.array([[1] * 4 + [0] * 3])
    [padded] = net.predict({"input_ids": ids, "attention_mask": mask})
    assert_close(minilm.embedding(net, ids[0, :4]), padded)
    assert np.linalg.norm(padded) == pytest.approx(1)


def test_a_small_gpt2_matches_pytorch(rng, tmp_path):
    torch.manual_seed(0)
    sizes = {"n_tokens": 11, "max_length": 9, "width": 8, "hidden": 8, "depth": 2}  # square, so shapes tell nothing
    state = references.gpt2_state(**sizes)
    net = nn.load(gpt2.MODEL, backend="numpy", settings=sizes | {"n_heads": 2})
    assert not net.import_torch(state, **gpt2.IMPORT).unused
    session = exported(net, tmp_path)
    for shape in ((1, 1), (5, 9)):
        ids = rng.integers(11, size=shape)
        expected = references.gpt2(state, torch.from_numpy(ids), 2, 2).numpy()
        assert_close(net.predict(ids), expected)
        assert_close(session.run(None, {"input": ids})[0], expected)
    ids = [3, 1]
    for _ in range(5):
        ids.append(int(references.gpt2(state, torch.tensor([ids]), 2, 2)[0, -1].argmax()))
    assert gpt2.greedy(net, [3, 1], 5) == ids


@pytest.mark.download
@pytest.mark.parametrize("runner", [*nn.settings.BACKENDS, "onnx"])
def test_published_resnet18_gives_pytorchs_logits(runner, tmp_path):
    from sklearn.datasets import load_sample_images

    photos = np.stack([image[100:324, 200:424] for image in load_sample_images().images])
    x, weights = ((photos / 255 - resnet18.MEAN) / resnet18.STD).astype("float32"), resnet18.download()
    net = resnet18.pretrained(weights, "numpy" if runner == "onnx" else runner)
    actual = exported(net, tmp_path).run(None, {"input": x})[0] if runner == "onnx" else net.predict(x)
    assert largest_gap(f"ResNet-18 on {runner}", actual, resnet_logits(weights, x)) < 1e-4


@pytest.mark.download
def test_published_resnet18_fine_tunes(tmp_path):
    assert resnet18.main(tmp_path, "torch") > 0.85


@pytest.mark.download
@pytest.mark.parametrize("runner", [*nn.settings.BACKENDS, "onnx"])
def test_published_gpt2_gives_the_logits_and_text_of_transformers(runner, tmp_path):
    from transformers import AutoModelForCausalLM

    twin = AutoModelForCausalLM.from_pretrained(gpt2.REPOSITORY).eval()
    net, tokenizer = gpt2.pretrained("numpy" if runner == "onnx" else runner)
    if runner == "onnx":
        session = exported(net, tmp_path)
        net.predict = lambda ids: session.run(None, {"input": ids})[0]
    prompt = tokenizer.encode("The best way to learn a language is").ids
    ids = twin.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    assert gpt2.greedy(net, prompt, 20) == ids[0].tolist()
    expected = twin(ids).logits.detach().numpy()
    # These logits are large, and float32 rounds in proportion, so the bound is relative.
    assert largest_gap(f"DistilGPT2 on {runner}", net.predict(ids.numpy()), expected) < 1e-5 * np.abs(expected).max()


@pytest.mark.download
@pytest.mark.parametrize("backend", nn.settings.ALL_BACKENDS)
def test_published_minilm_gives_the_embeddings_of_transformers(backend, rng):
    from transformers import AutoModel

    twin, (net, _) = AutoModel.from_pretrained(minilm.REPOSITORY).eval(), minilm.pretrained(backend)
    for length in (3, 40, 17, 9):
        ids = rng.integers(30522, size=length)
        expected = torch.nn.functional.normalize(twin(torch.tensor(ids[None])).last_hidden_state.mean(1))
        assert_close(minilm.embedding(net, ids), expected[0].detach().numpy())
