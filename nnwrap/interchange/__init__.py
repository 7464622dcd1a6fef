"""Weights in from PyTorch and luchador, and models out to ONNX. No framework is imported."""

from nnwrap.interchange.exporting import export
from nnwrap.interchange.luchador.importing import converted, from_luchador, is_luchador
from nnwrap.interchange.torch.importing import ImportReport, from_torch

__all__ = ["ImportReport", "converted", "export", "from_luchador", "from_torch", "is_luchador"]
