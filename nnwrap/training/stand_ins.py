"""Stand-ins for the user's classes that only training needs, so that a saved network predicts without them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from nnwrap.core import registry
from nnwrap.errors import ConfigError


def _stand_in(base: type[registry.Component], config: Mapping[str, Any], error: ConfigError) -> type[Any]:
    """A class that holds a missing one's arguments and writes them back, and that raises `error` if it is used."""
    if base.kind in ("layer", "node", "feature", "target") or config.get("module") in (None, registry.BUILT_IN):
        raise error

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ConfigError(f"{error.args[0]}. Then load the file again.")

    own = [str(name) for name in config.get("args") or {} if name not in base.fields()]
    members: dict[str, Any] = dict.fromkeys(("__call__", "apply", "build", "draw", "statistics"), refuse)
    members |= {"__module__": str(config["module"]), "__annotations__": dict.fromkeys(own, Any)}
    return type(str(config["typename"]), (base,), members, abstract=True)


@contextmanager
def allowed() -> Iterator[None]:
    """Inside, a custom cost, optimizer, metric, initializer or the like that is not defined gets a stand-in."""
    token = registry.on_missing.set(_stand_in)
    try:
        yield
    finally:
        registry.on_missing.reset(token)
