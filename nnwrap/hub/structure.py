"""For each family, the settings of its file that take arithmetic or a loop."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnwrap.core.fields import Count, Index, read
from nnwrap.hub.family import Family, activation, not_implemented
from nnwrap.layers.blocks import within_limit
from nnwrap.ops.windows import pair

Options = dict[str, Any]
_TIMM_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet26": ("bottleneck", [2, 2, 2, 2]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}


def _numbered(count: int, each: Callable[[int], list[Any]], scope: str = "blocks") -> dict[str, Any]:
    """A block that holds, under the scopes 0, 1 and so on, the layers that `each` gives."""
    within_limit(10 * read(count, Index, "the number of layers"))
    return {
        "Block": {"scope": scope, "layers": [{"Block": {"scope": str(i), "layers": each(i)}} for i in range(count)]}
    }


def _residuals(*paths: list[Any]) -> list[Any]:
    return [{"Residual": {"scope": "", "layers": path}} for path in paths]


def _bert(family: Family, options: Options) -> Options:
    own = options["classifier_dropout"]
    return {
        "embeddings": family.part("parts", "embeddings", **options),
        "blocks": _numbered(options["num_hidden_layers"], lambda _: family.part("parts", "block", **options)),
        "classifier_dropout": options["hidden_dropout_prob"] if own is None else own,
    }


def _gpt2(family: Family, options: Options) -> Options:
    options = options | {"n_inner": options["n_inner"] or 4 * options["hidden_size"]}
    scale = (options["n_head"] / read(options["hidden_size"], Count, "n_embd")) ** 0.5
    scale = scale if options["scale_attn_weights"] else 1.0

    def block(i: int) -> Any:
        return family.part(
            "parts", "block", **options, scale=scale / (1 + i * options["scale_attn_by_inverse_layer_idx"])
        )

    return {"blocks": _numbered(options["n_layer"], block)}


def _rotary_base(options: Options) -> float | list[float]:
    """The base of the rotary positions or, if a config scales them, each pair's frequency."""
    option = "rope_scaling" if options["rope_scaling"] else "rope_parameters"
    given = {key: x for key, x in read(options[option] or {}, Mapping, option).items() if x is not None}
    base, kind = given.pop("rope_theta", options["rope_theta"]), given.pop("type", "default")
    kind = given.pop("rope_type", kind)
    needed = {"default": [], "linear": ["factor"]}
    needed["llama3"] = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    if kind not in list(needed) or given.keys() != set(needed[kind]):
        raise not_implemented(option, options[option])
    if kind == "default":
        return float(read(base, float, "rope_theta"))
    size = options["head_dim"] or options["hidden_size"] // options["num_attention_heads"]
    factor, *llama3 = (read(given[key], float, key) for key in needed[kind])
    speeds, kept = read(base, float, "rope_theta") ** (-np.arange(0, size, 2) / size), 0.0
    if llama3:  # pairs that turn often within the original length keep their speed, and those between are blended
        fewest, most, length = llama3
        kept = np.clip((length * speeds / (2 * np.pi) - fewest) / (most - fewest), 0, 1)
    return list(map(float, speeds * (kept + (1 - kept) / factor)))


def _llama(family: Family, options: Options) -> Options:
    base, kinds = _rotary_base(options), options.get("layer_types")
    if kinds and (set(kinds) - {"full_attention", "sliding_attention"} or len(kinds) != options["num_hidden_layers"]):
        raise not_implemented("layer_types", kinds)

    def block(i: int) -> Any:
        slides = kinds[i] == "sliding_attention" if kinds else i >= options.get("max_window_layers", 0)
        window = options.get("sliding_window") if slides and options.get("use_sliding_window", True) else None
        return family.part("parts", "block", **options, rotary_base=base, window=window)

    return {"blocks": _numbered(options["num_hidden_layers"], block)}


def _t5(family: Family, options: Options) -> Options:
    named = options["feed_forward_proj"]
    options = options | {
        "activation": "gelu_tanh"
        if named == "gated-gelu"
        else activation(named.removeprefix("gated-"), "feed_forward_proj")
    }

    def part(name: str, **settings: object) -> Any:
        return family.part("parts", name, **options, **settings)

    def block(decodes: bool) -> list[Any]:
        inputs = {"bias": "positions"} | ({} if decodes else {"mask": "mask"})
        paths = [part("attend", kind="attention", causal=decodes, inputs=inputs)]
        if decodes:
            paths.append(part("attend", kind="cross", causal=False, inputs={"memory": "encoded", "mask": "mask"}))
        return _residuals(*paths, part("feed_forward", widening=part("gated" if "gated-" in named else "plain")))

    encoder = _numbered(options["num_layers"], lambda _: block(False))
    decoder = _numbered(options["num_decoder_layers"] or options["num_layers"], lambda _: block(True))
    scales = options["tie_word_embeddings"] and options["scale_decoder_outputs"] is not False
    return {
        "encoder": part("stack", blocks=encoder, causal=False, shared=None),
        "decoder": part("stack", blocks=decoder, causal=True, shared={"weight": "tokens/weight"}),
        "output_scale": options["d_model"] ** -0.5 if scales else 1.0,
    }


def _whisper(family: Family, options: Options) -> Options:
    def block(side: str) -> list[Any]:
        own = options | {"n_heads": options[f"{side}_attention_heads"], "inner": options[f"{side}_ffn_dim"]}
        paths = [family.part("parts", "attend", **own, kind="attention", causal=side == "decoder", inputs=None)]
        if side == "decoder":
            paths.append(
                family.part("parts", "attend", **own, kind="cross", causal=False, inputs={"memory": "encoded"})
            )
        return _residuals(*paths, family.part("parts", "feed_forward", **own))

    return {
        "encoder": _numbered(options["encoder_layers"], lambda _: block("encoder")),
        "decoder": _numbered(options["decoder_layers"], lambda _: block("decoder")),
    }


def _vit(family: Family, options: Options) -> Options:
    options = options | {"biases": options["qkv_bias"] or ["out"]}
    is_gated = options.get("use_swiglu_ffn")
    if "mlp_ratio" in options:
        inner = int(options["hidden_size"] * options["mlp_ratio"])
        options["intermediate_size"] = (int(inner * 2 / 3) + 7) // 8 * 8 if is_gated else inner

    def path(part: str, kind: str) -> list[Any]:
        return [*family.part("parts", part, **options), *(family.part("parts", "scaled", **options, kind=kind) or ())]

    def block(_: int) -> list[Any]:
        return _residuals(path("attend", "attention"), path("gated" if is_gated else "feed_forward", "feed_forward"))

    sides = zip(pair(options["image_size"], "image_size"), pair(options["patch_size"], "patch_size"), strict=True)
    return {"blocks": _numbered(options["num_hidden_layers"], block), "grid": [side // patch for side, patch in sides]}


def _resnet(family: Family, options: Options) -> Options:
    if name := options.get("architecture"):
        if name not in _TIMM_RESNETS:
            raise not_implemented("architecture", name)
        kind, depths = _TIMM_RESNETS[name]
        sizes = [width * (1 if kind == "basic" else 4) for width in (64, 128, 256, 512)]
        options = options | {"layer_type": kind, "depths": depths, "hidden_sizes": sizes}
    if options["layer_type"] not in ("basic", "bottleneck"):
        raise not_implemented("layer_type", options["layer_type"])
    act, depths = options["hidden_act"], read(options["depths"], list[Count], "depths")
    widths = read([options["embedding_size"], *options["hidden_sizes"]], list[Count], "hidden_sizes")

    def convolve(width: int, size: int, stride: int, activation: str) -> Any:
        sizes = {"width": width, "size": size, "stride": stride, "margin": size // 2}
        return family.part("parts", "convolve", **sizes, activation=activation)

    def unit(stage: int, number: int) -> dict[str, Any]:
        width, stride = widths[stage + 1], 2 if not number and (stage or options["downsample_in_first_stage"]) else 1
        early = stride if options["downsample_in_bottleneck"] else 1
        # Within a unit the publisher always uses ReLU.
        steps = [(width, 3, stride, "relu"), (width, 3, 1, "linear")]
        if options["layer_type"] == "bottleneck":
            steps = [(width // 4, 1, early, "relu"), (width // 4, 3, stride // early, "relu"), (width, 1, 1, "linear")]
        changes = stride > 1 or (not number and width != widths[stage])
        shortcut = convolve(width, 1, stride, "linear") if changes else None
        layers = [_numbered(len(steps), lambda i: convolve(*steps[i]), "")]
        return {"Residual": {"scope": "", "layers": layers, "shortcut": shortcut, "activation": act}}

    def stage(i: int) -> dict[str, Any]:
        return _numbered(depths[i], lambda number: [unit(i, number)], str(i))

    stages = [stage(i) for i in range(min(len(depths), len(widths) - 1))]
    return {"stem": convolve(widths[0], 7, 2, act), "stages": stages}


_RULES = {"bert": _bert, "gpt2": _gpt2, "llama": _llama, "t5": _t5, "whisper": _whisper, "vit": _vit, "resnet": _resnet}


def settings_of(family: Family, options: Options) -> Options:
    """The options, and all else that the family's layers and heads take."""
    return options | _RULES[(family.parent or family).name](family, options)
