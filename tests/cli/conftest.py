"""The commands' tests use the files and models of those below them."""

from tests.models.conftest import build, load
from tests.storage.conftest import contents, flip, path, python, saved

__all__ = ["build", "contents", "flip", "load", "path", "python", "saved"]
