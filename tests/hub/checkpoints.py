"""Tiny random checkpoints, made and saved by transformers."""

import json

import numpy as np
import torch

VOCABULARY = 61
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "fine", "awful", "the", "film", "was", "##s", "a"]
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES = {
    "Bert": TEXT | {"intermediate_size": 24, "max_position_embeddings": 40},
    "DistilBert": TEXT | {"hidden_dim": 24, "max_position_embeddings": 40},
    "GPT2": TEXT | {"n_positions": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    "Llama": TEXT | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2},
    "T5": {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 3}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0},
    "ViT": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 12, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
    "Whisper": {"vocab_size": VOCABULARY, "num_mel_bins": 8, "d_model": 16, "max_source_positions": 50}
    | {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 20, "max_target_positions": 40, "begin_suppress_tokens": [3]}
    | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 1},
}
SIZES |= {"Roberta": SIZES["Bert"], "XLMRoberta": SIZES["Bert"], "Dinov2": SIZES["ViT"]}
SIZES |= {"Qwen2": SIZES["Llama"], "Mistral": SIZES["Llama"], "ViT": SIZES["ViT"] | {"intermediate_size": 24}}


def family(name):
    return next(each for each in SIZES if name.startswith(each))


def publish(folder, name, shard="1GB", **options):
    """Saves a model of that class, in which no weight keeps a usual value such as 0 or 1, and returns it."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES[family(name)] | options)).eval()
    with torch.no_grad():
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                noise = torch.randn_like(value) * (0.1 if value.ndim == 4 else 0.3)
                value += noise.abs() if "running_var" in key else noise
    model.save_pretrained(folder, max_shard_size=shard)
    if "Bert" in name:
        (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    if family(name) in ("ViT", "Dinov2", "ResNet"):
        settings = {"size": 12, "resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return model


def inputs_for(name, rng):
    """A padded batch."""
    if family(name) in ("ViT", "Dinov2", "ResNet"):
        side = 12 if family(name) == "ViT" else 20
        return {"pixel_values": rng.normal(size=(3, 3, side, side)).astype("float32")}
    mask = np.arange(14) < np.array([[14], [5], [9]])
    ids = np.where(mask, rng.integers(3, VOCABULARY, mask.shape), int("Roberta" in name))
    inputs = {"input_ids": ids, "attention_mask": mask.astype("int64")}
    if name.startswith("Bert"):
        inputs["token_type_ids"] = rng.integers(0, 2, mask.shape)
    if name.startswith("Whisper"):
        inputs = {"input_features": rng.normal(size=(3, 8, 100)).astype("float32")}
    if "Conditional" in name:
        inputs["decoder_input_ids"] = rng.integers(3, VOCABULARY, (3, 13))
    return inputs


def reference(model, inputs):
    with torch.no_grad():
        y = model(**{name: torch.as_tensor(x) for name, x in inputs.items()})
    if "start_logits" in y:
        return torch.stack([y.start_logits, y.end_logits], -1).numpy()
    return (y.logits if "logits" in y else y.last_hidden_state).numpy()


def greedy(model, prompt, count):
    """The new ids that transformers gives for one row."""
    given = {"input_features" if prompt.ndim > 1 else "input_ids": torch.as_tensor(prompt)[None]}
    if prompt.ndim == 1:
        given["attention_mask"] = torch.ones_like(given["input_ids"])
    ids = model.generate(**given, max_new_tokens=count, do_sample=False)[0].tolist()
    return ids if prompt.ndim > 1 else ids[1 if model.config.is_encoder_decoder else len(prompt) :]
