"""How a layer says where another framework keeps its parameters, and in which layout."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from nnwrap.core.dtypes import Array
from nnwrap.errors import ConfigError


class Stored:
    """One way to make a parameter from another framework's arrays: `convert(*arrays)`, given those of `names`.

    Names are relative to the layer's PyTorch module, as in `Stored("weight", convert=np.transpose)`, or to its group in
    a Keras file, where "vars/0" is the first weight that the Keras layer made.
    """

    def __init__(self, *names: str, convert: Callable[..., Array] = np.asarray) -> None:
        if not all(isinstance(name, str) for name in names):
            raise ConfigError(f'Stored takes names and then a keyword, as in Stored("a", "b", convert=f); got {names}')
        self.names, self.convert = names, convert


@dataclass(frozen=True)
class Layout:
    """What `torch_layout` and `keras_layout` return. `slots` has a Stored for each parameter, or a list to try in turn.

    - `cautions` are added to the import's report, such as an argument whose default differs there.

    The rest are for PyTorch alone:

    - `module` is the module's dotted name, if that is not the layer's scope.
    - `absent(names, strict)` gives a value for each slot that the module was built without, if it holds arrays of
      just those names. In a `strict` import, every array has found its layer.
    - `output_axis` is where the stored weight has its outputs, which spectral normalization needs to know.
    """

    slots: Mapping[str, Stored | Sequence[Stored]]
    _: KW_ONLY
    module: str | None = None
    absent: Callable[[Collection[str], bool], Mapping[str, float]] | None = None
    cautions: Sequence[str] = ()
    output_axis: int = 0

    def __post_init__(self) -> None:
        for slot, ways in self.slots.items():
            if not all(isinstance(way, Stored) for way in (ways if isinstance(ways, list | tuple) else [ways])):
                raise ConfigError(f"the slot {slot!r} needs an nn.Stored, or a list of them; got {ways!r}")


def in_keras_order(slots: Iterable[str], convert: Callable[..., Array] = np.asarray) -> Layout:
    """The layout of a Keras layer whose weights are these parameters in turn."""
    return Layout({slot: Stored(f"vars/{i}", convert=convert) for i, slot in enumerate(slots)})
