"""Telling a model's hidden matrices from its tables and its output layers, by how the loss uses them."""

from collections.abc import Sequence

from nnwrap.graph import Node, Tensor, Variable
from nnwrap.graph.walk import ordered
from nnwrap.ops import base, mode
from nnwrap.ops.indexing import TAKE
from nnwrap.ops.loops import SCAN
from nnwrap.ops.lstm import LSTM


def is_matrix(variable: Variable) -> bool:
    """Whether it has several rows and columns, with its last axis as the columns and all others as the rows."""
    return variable.n_dim > 1 and 1 < variable.shape[-1] < (variable.size or 0)


def _parameters_read(node: Node, made_of: dict[Tensor, set[Variable]]) -> set[Variable]:
    return {variable for x in node.inputs for variable in made_of.get(x, ())}


def _is_product(node: Node) -> bool:
    return node.op.multiplications is not None or node.op in (LSTM, SCAN)


def _weights_in(nodes: Sequence[Node]) -> dict[Tensor, set[Variable]]:
    """The parameters behind each tensor that is a weight: a parameter, or one that is scaled, cast or rearranged."""
    made_of: dict[Tensor, set[Variable]] = {}
    for node in nodes:
        for x in node.inputs:
            if isinstance(x, Variable) and (x.trainable or x.role == "parameter"):
                made_of[x] = {x}
        is_number = node.op in (base.CONSTANT, base.SIZE) and not node.outputs[0].dims
        if is_number or (node.inputs and all(x in made_of for x in node.inputs)):
            made_of |= dict.fromkeys(node.outputs, _parameters_read(node, made_of))
    return made_of


def hidden_matrices(loss: Tensor) -> set[Variable]:
    """The matrices that multiply some data on the way to `loss`, but for lookup tables and the last on any path."""
    in_training = mode.follow(True)
    nodes = ordered([loss], follow=in_training)
    made_of = _weights_in(nodes)
    layers = {
        node: parameters
        for node in nodes
        if _is_product(node) and node.outputs[0] not in made_of and (parameters := _parameters_read(node, made_of))
    }
    tables = {variable for node in nodes if node.op is TAKE for variable in made_of.get(node.inputs[0], ())}
    after_all_layers = ordered([loss], follow=lambda node: () if node in layers else in_training(node))
    last = {variable for node in after_all_layers for variable in layers.get(node, ())}
    multiplied = {variable for parameters in layers.values() for variable in parameters if is_matrix(variable)}
    return multiplied - tables - last
