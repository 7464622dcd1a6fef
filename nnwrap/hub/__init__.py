"""Published models: from a name or a folder to layers, weights and preprocessing."""

from nnwrap.hub.layer import Pretrained

__all__ = ["Pretrained"]
