"""The layers that a `build` makes are known by their scope, or by their class and arguments."""

import pytest

import nnwrap as nn
from nnwrap.errors import ConfigError
from nnwrap.layers import Dense


class Branching(nn.Layer):
    scopes: list[str | None]

    def build(self, x):
        if x.n_dim == 2:
            return Dense(2, scope=self.scopes[0])(x)
        return Dense(2, scope=self.scopes[1])(x[:, 0])


@pytest.mark.parametrize(("scopes", "count"), [([None, None], 2), (["a", "a"], 2), (["a", "b"], 4)])
def test_a_child_made_on_either_branch(scopes, count):
    layer = Branching(scopes)
    for shape in ((None, 3), (None, 5, 3), (None, 3)):
        layer(nn.Input(shape))
    assert len(layer.get_parameters_to_train()) == count


def test_children_that_cannot_be_told_apart_need_scopes():
    class Optional(nn.Layer):
        def build(self, x):
            return Dense(3)(Dense(3)(x[:, 0]) if x.n_dim == 3 else x)

    (layer := Optional())(nn.Input((None, 3)))
    with pytest.raises(ConfigError, match="Give each Dense a `scope`"):
        layer(nn.Input((None, 5, 3)))
