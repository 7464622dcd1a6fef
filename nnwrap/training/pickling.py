"""A Network is pickled as its saved file would be: its model as a definition, and its state as arrays."""

import importlib
import json
import re
from contextlib import suppress

from nnwrap.data.encoding import Encoding
from nnwrap.errors import ConfigError, Error
from nnwrap.graph import names
from nnwrap.models import Model, make_model
from nnwrap.training import checkpoint
from nnwrap.training.options import Train
from nnwrap.training.state import TrainState


def definition(state: TrainState) -> str:
    """The definition to pickle."""
    try:
        return checkpoint.definition(state)
    except Error as error:
        raise ConfigError(
            f"a network is pickled as its saved file, which cannot describe this model: {error}"
        ) from None


def rebuilt(text: str) -> tuple[Model, Train, Encoding | None, str]:
    """The model, the options, any encoding, and the model's own part of a pickled definition."""
    # Pickle would import the modules of the objects in it, and this model's classes are there by name alone.
    for module in set(re.findall(r'"module": "([\w.]+)"', text)):
        with suppress(ImportError):
            importlib.import_module(module)
    parts = json.loads(text)
    with names.Namespace():
        encoding = Encoding.from_config(parts["data"]) if "data" in parts else None
        return make_model(parts["model"]), Train.from_config(parts["train"]), encoding, json.dumps(parts["model"])
