"""The kinds of columns that a model can take, under `features` in a model file's `data` section."""

from nnwrap.data.features.category import Category, Labels
from nnwrap.data.features.date import Date
from nnwrap.data.features.feature import Feature
from nnwrap.data.features.image import Image
from nnwrap.data.features.number import Number
from nnwrap.data.features.text import Text

__all__ = ["Category", "Date", "Feature", "Image", "Labels", "Number", "Text"]
