"""Models in from Keras, weights in from PyTorch and luchador, and models out to ONNX. No framework is imported."""

from nnwrap.interchange.exporting import export
from nnwrap.interchange.keras.archive import is_keras
from nnwrap.interchange.keras.importing import KerasImport, from_keras
from nnwrap.interchange.keras.layer import KerasLayer, keras_converter
from nnwrap.interchange.luchador.importing import from_luchador, is_luchador
from nnwrap.interchange.torch.importing import ImportReport, from_torch
from nnwrap.session.formats import ForeignFormat, register_format

register_format(ForeignFormat(is_luchador, from_luchador))

__all__ = [
    "ImportReport",
    "KerasImport",
    "KerasLayer",
    "export",
    "from_keras",
    "from_luchador",
    "from_torch",
    "is_keras",
    "is_luchador",
    "keras_converter",
]
