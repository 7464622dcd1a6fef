"""Network, and the loop, batches and callbacks behind it."""

from nnwrap.training.callbacks import Callback, Checkpoint
from nnwrap.training.loading import load
from nnwrap.training.network import Network
from nnwrap.training.published import pretrained

__all__ = ["Callback", "Checkpoint", "Network", "load", "pretrained"]
