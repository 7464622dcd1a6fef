"""Each family against transformers, over its config's options."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

import nnwrap as nn
from nnwrap.errors import ConfigError, FeedError, FileError
from tests.hub.checkpoints import greedy, inputs_for, publish, reference

LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 100.0}
CASES = [
    ("BertModel", {}),
    ("BertForMaskedLM", {"hidden_act": "gelu_new"}),
    ("BertForMaskedLM", {"tie_word_embeddings": False}),
    ("BertForSequenceClassification", {"num_labels": 3, "layer_norm_eps": 0.01}),
    ("BertForTokenClassification", {"hidden_act": "relu"}),
    ("BertForQuestionAnswering", {}),
    ("RobertaForMaskedLM", {}),
    ("XLMRobertaForSequenceClassification", {"type_vocab_size": 1}),
    ("DistilBertForMaskedLM", {"sinusoidal_pos_embds": True}),
    ("DistilBertForSequenceClassification", {"activation": "relu"}),
    ("DistilBertForQuestionAnswering", {}),
    ("GPT2LMHeadModel", {}),
    ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 20, "tie_word_embeddings": False}),
    ("GPT2ForSequenceClassification", {"scale_attn_weights": False}),
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "head_dim": 8, "rope_parameters": LLAMA3}),
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("Qwen2ForCausalLM", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("MistralForCausalLM", {"sliding_window": 5}),
    ("T5ForConditionalGeneration", {}),
    (
        "T5ForConditionalGeneration",
        {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1, "tie_word_embeddings": False},
    ),
    ("T5EncoderModel", {}),
    ("ViTForImageClassification", {"qkv_bias": False}),
    ("Dinov2Model", {"use_swiglu_ffn": True}),
    ("Dinov2ForImageClassification", {"mlp_ratio": 2}),
    ("ResNetModel", {"layer_type": "basic", "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", {"downsample_in_bottleneck": True, "hidden_act": "silu"}),
    ("WhisperForConditionalGeneration", {}),
]


def close(actual, expected, inputs=None):
    if inputs and "attention_mask" in inputs and actual.shape[:2] == inputs["attention_mask"].shape:
        actual, expected = (y[inputs["attention_mask"] > 0] for y in (actual, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_checkpoint_gives_its_publishers_results_and_exports_back(name, options, tmp_path, rng):
    backends = nn.settings.BACKENDS
    backend = backends[CASES.index((name, options)) % len(backends)]
    model, inputs = publish(tmp_path / "a", name, "10KB", **options), inputs_for(name, rng)
    net, expected = nn.pretrained(tmp_path / "a", backend), reference(model, inputs)
    close(net.predict(inputs), expected, inputs)
    net.export_pretrained(tmp_path / "b")
    close(reference(type(model).from_pretrained(tmp_path / "b"), inputs), expected, inputs)
    if name.endswith(("LMHeadModel", "CausalLM", "Generation")):
        prompts = inputs.get("input_features")
        if prompts is None:
            prompts = [row[mask > 0] for row, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
        assert net.generate(prompts, max_new_tokens=9) == [greedy(model, prompt, 9) for prompt in prompts]
        assert net.generator._can_cache


def test_a_saved_file_needs_no_source(tmp_path, backend):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    model = publish(tmp_path / "a", "BertForSequenceClassification", id2label=labels)
    nn.pretrained(tmp_path / "a", "numpy").save(tmp_path / "net.h5")
    (tmp_path / "a").rename(tmp_path / "gone")
    net = nn.load(tmp_path / "net.h5", backend)
    ids = {"input_ids": [[2, 9, 10, 12, 3, 5, 3]], "token_type_ids": [[0, 0, 0, 0, 0, 1, 1]]}
    close(net.predict([("The films", "GOOD"), ("a", "bad bad bad bad bad")])[:1], reference(model, ids))
    assert net.labels == list(labels.values())
    hidden = pickle.loads(pickle.dumps(net)).predict(["good", "the film was bad"], outputs="hidden")
    assert [y.shape for y in hidden] == [(3, 16), (6, 16)]
    close(net.predict(np.array([[2, 5, 3]])), net.predict("good")[None])


@pytest.mark.parametrize("mode", ["cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens"])
def test_sentence_pooling(mode, tmp_path):
    model = publish(tmp_path, "BertModel")
    modules = [{"type": f"models.{kind}", "path": kind} for kind in ("Transformer", "Pooling", "Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps(modules[: 2 if "sqrt" in mode else 3]))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    found = nn.pretrained(tmp_path, "numpy").predict(["bad", "the film was good"])
    for y, ids in zip(found, ([2, 6, 3], [2, 9, 10, 11, 3]), strict=True):
        h = reference(model, {"input_ids": [ids]})[0]
        pooled = {"cls_token": h[0], "mean_tokens": h.mean(0), "max_tokens": h.max(0)}.get(mode)
        close(y, h.sum(0) / len(h) ** 0.5 if pooled is None else pooled / np.linalg.norm(pooled))


def test_images_and_sounds_are_prepared_as_their_publisher_does(tmp_path, rng):
    import PIL.Image
    import soundfile
    import transformers

    image = PIL.Image.fromarray(rng.integers(0, 256, (37, 53, 3), "uint8"))
    image.save(tmp_path / "image.png")
    cropped = {"size": {"shortest_edge": 15}, "crop_size": {"height": 12, "width": 12}}
    for name, processor in [
        ("ViTModel", transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})),
        ("Dinov2Model", transformers.BitImageProcessorPil(**cropped)),
        ("ResNetModel", transformers.ConvNextImageProcessorPil(size={"shortest_edge": 12}, crop_pct=0.8)),
    ]:
        publish(tmp_path / name, name)
        processor.save_pretrained(tmp_path / name)
        found = nn.pretrained(tmp_path / name, "numpy").encode([tmp_path / "image.png", image, np.asarray(image)])
        close(found["pixel_values"], np.array(processor([image] * 3)["pixel_values"]))

    publish(tmp_path / "whisper", "WhisperForConditionalGeneration")
    net, sound = nn.pretrained(tmp_path / "whisper", "numpy"), rng.uniform(-0.5, 0.5, 9000).astype("float32")
    soundfile.write(tmp_path / "sound.wav", np.stack([sound, sound], 1), 16000, "FLOAT")
    expected = transformers.WhisperFeatureExtractor(8, chunk_length=1)(sound, sampling_rate=16000)["input_features"]
    close(net.encode([sound, tmp_path / "sound.wav"])["input_features"], np.concatenate([expected] * 2))
    long = np.tile(sound, 5)
    windows = net.predictor.processor.audio.windows(long)
    assert max(map(len, windows)) <= 16000 and np.array_equal(np.concatenate(windows), long)


def test_timm_names(tmp_path, rng):
    import re

    sizes = {"layer_type": "basic", "embedding_size": 64, "hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}
    model, arrays = publish(tmp_path, "ResNetForImageClassification", **sizes), {}
    for key, array in safetensors.numpy.load_file(tmp_path / "model.safetensors").items():
        key = re.sub(r"resnet.encoder.stages.(\d).layers", lambda m: f"layer{int(m[1]) + 1}", key)
        key = key.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
        key = re.sub(r"layer\.(\d).(c|n)\w+", lambda m: f"{'conv' if m[2] == 'c' else 'bn'}{int(m[1]) + 1}", key)
        arrays[re.sub(r"shortcut.(c|n)\w+", lambda m: f"downsample.{int(m[1] == 'n')}", key)] = array
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}')
    inputs = inputs_for("ResNet", rng)
    close(nn.pretrained(tmp_path, "numpy").predict(inputs), reference(model, inputs))


def test_what_would_change_a_result_is_refused_by_name(tmp_path):
    publish(tmp_path, "BertModel")
    for config, error, message in [
        ({"position_embedding_type": "relative_key"}, ConfigError, "position_embedding_type: 'relative_key'"),
        ({"new_trick": 3}, ConfigError, "new_trick: 3"),
        ({"is_decoder": True}, ConfigError, "is_decoder"),
        ({"hidden_act": "quick_gelu"}, ConfigError, "hidden_act"),
        ({"model_type": "bart"}, ConfigError, "no family"),
        ({"architectures": ["BertForMultipleChoice"]}, ConfigError, "BertForMultipleChoice"),
        ({"architectures": ["BertForMaskedLM"]}, FileError, "has no cls.predictions"),
        ({"num_hidden_layers": 1}, FileError, "encoder.layer.1"),
        ({"num_hidden_layers": 10**9}, ConfigError, "limit"),
        ({"intermediate_size": 25}, FileError, "shape"),
    ]:
        with pytest.raises(error, match=message):
            nn.pretrained(tmp_path, "numpy", config=config)
    net = nn.pretrained(tmp_path, "numpy")
    with pytest.raises(FeedError, match="text 1 has 52 tokens"):
        net.predict(["a", "a " * 50])
    for given, message in [(("a", "good"), "a pair or two rows"), ([], "no rows"), (["a", None], "row 1")]:
        with pytest.raises(FeedError, match=message):
            net.predict(given)
    assert [len(y) for y in net.predict(text for text in ("a", "a film"))] == [3, 4]
    with pytest.raises(FileError, match="give n_labels"):
        nn.pretrained(tmp_path, "numpy", head="classifier")
    with pytest.raises(ConfigError, match="cannot generate"):
        net.generate("a")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileError, match="never opened"):
        nn.pretrained(tmp_path, "numpy")
    with pytest.raises(FileError, match="no such folder"):
        nn.pretrained(tmp_path / "nothing", "numpy")
