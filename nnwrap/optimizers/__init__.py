"""Optimizers: short formulas over shared stages."""

from nnwrap.optimizers import schedules
from nnwrap.optimizers.groups import Group
from nnwrap.optimizers.layerwise import Adafactor, Lamb
from nnwrap.optimizers.muon import Muon
from nnwrap.optimizers.optimizer import GradientNorms, Optimizer
from nnwrap.optimizers.recipes import (
    SGD,
    SM3,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    GravesRMSProp,
    LazyAdam,
    Lion,
    Momentum,
    NeonRMSProp,
    RMSProp,
)
from nnwrap.optimizers.slots import Slots

__all__ = [
    "SGD",
    "SM3",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "GradientNorms",
    "GravesRMSProp",
    "Group",
    "Lamb",
    "LazyAdam",
    "Lion",
    "Momentum",
    "Muon",
    "NeonRMSProp",
    "Optimizer",
    "RMSProp",
    "Slots",
    "schedules",
]
