"""How a publisher prepares images."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.core.fields import Count, read
from nnwrap.data.features import Image
from nnwrap.errors import ConfigError
from nnwrap.hub.family import not_implemented
from nnwrap.hub.source import Files, parsed

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_KNOWN = {
    *("size", "do_resize", "resample", "crop_size", "do_center_crop", "crop_pct", "do_rescale", "rescale_factor"),
    *("do_normalize", "image_mean", "image_std", "do_convert_rgb", "use_square_size", "default_to_square", "device"),
    *("feature_extractor_type", "image_processor_type", "processor_class", "_valid_processor_keys", "data_format"),
}


def _sides(size: Any) -> tuple[int, int]:
    sides = (size.get("height"), size.get("width")) if isinstance(size, dict) else (size, size)
    return read(sides, tuple[Count, Count], "the size of its images")  # type: ignore[no-any-return]


def _timm_settings(config: dict[str, Any]) -> dict[str, Any]:
    """timm's settings in the words of transformers."""
    if config.get("crop_mode", "center") != "center":
        raise not_implemented("crop_mode", config["crop_mode"])
    side = config.get("input_size", [3, 224, 224])[-1]
    return {
        "size": {"shortest_edge": int(side / config.get("crop_pct", 0.875))},
        "crop_size": side,
        "do_center_crop": True,
        "resample": _FILTERS.index(config.get("interpolation", "bicubic")),
        "image_mean": config.get("mean", _IMAGENET["image_mean"]),
        "image_std": config.get("std", _IMAGENET["image_std"]),
    }


@dataclass
class ImageRecipe:
    """`feature` brings an image to its size. Its values, from 0 to 1, then become `value * gain + offset`."""

    feature: Image
    gain: Array
    offset: Array

    @classmethod
    def of(cls, files: Files) -> Self:
        """The recipe in a publisher's files."""
        config = parsed(files, "config.json")
        given = parsed(files, "preprocessor_config.json")
        given = _timm_settings(config["pretrained_cfg"]) if "pretrained_cfg" in config else given
        if not given:
            raise ConfigError("it has no preprocessor_config.json, so it takes only `pixel_values`")
        for key in (key for key, value in given.items() if value and key not in _KNOWN):
            raise not_implemented(f"preprocessor_config.{key}", given[key])
        size = given.get("size", 224)
        shortest = size.get("shortest_edge") if isinstance(size, dict) else None
        resize: Any
        if config.get("model_type") == "resnet" and "crop_size" not in given and (shortest or isinstance(size, int)):
            side = shortest or size  # ConvNeXt's processor, which crops only small images
            resize = int(side / (given.get("crop_pct") or 0.875)) if side < 384 else None
            size = side
        elif given.get("do_center_crop"):
            resize, size = shortest or (size if isinstance(size, int) else _sides(size)), given.get("crop_size", 224)
        else:
            resize, size = shortest, shortest or size
        interpolation: Any = _FILTERS[read(given.get("resample", 2), int, "resample") % len(_FILTERS)]
        channels = config.get("num_channels", 3)
        feature = Image(_sides(size), channels, resize=resize or _sides(size), interpolation=interpolation)
        scale = 255 * given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 255
        normalises = given.get("do_normalize", True)
        mean, std = (np.ravel(given.get(key, 0.5) if normalises else i) for i, key in enumerate(_IMAGENET))
        return cls(feature, scale / std, -mean / std)
