"""Components: classes with typed fields that register themselves, and are made from and written as data."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform, get_origin, get_type_hints

import numpy as np

from nnwrap.core.fields import check_keys, read, remarked, shown, where
from nnwrap.errors import ConfigError, located, suggest

REQUIRED: object = inspect.Parameter.empty  # the default of an argument that has none
BUILT_IN = "nnwrap"
NODES = ("layer", "cost", "optimizer")  # the kinds that can stand among a model's layers

# Keyed by kind and folded name. A user's class hides a built-in one of its name, except from saved files.
_built_in: dict[tuple[str, str], type["Component"]] = {}
_custom: dict[tuple[str, str], type["Component"]] = {}
BASES: dict[str, type["Component"]] = {}  # the class that introduces each kind
# If set, it is asked for a class in place of one that is not known: (its kind's base, its config, the error).
on_missing: ContextVar[Callable[..., type] | None] = ContextVar("on_missing", default=None)


class Field(NamedTuple):
    """One argument of a component: its annotation, its default or `REQUIRED`, and whether it may be positional."""

    hint: Any
    default: object
    positional: bool


def _key(kind: str, name: str) -> tuple[str, str]:
    folded = name.replace("_", "").lower()
    # "Xavier" is XavierInitializer, but a user's DenseLayer must not take the place of Dense.
    return kind, folded if kind in NODES else folded.removesuffix(kind)


class _ArgumentsAsSignature:
    """Has `help` and editors show a component class's arguments, where they would show (*args, **kwargs)."""

    def __get__(self, instance: object, owner: type["Component"]) -> inspect.Signature | None:
        if instance is not None:  # a layer is called on its inputs
            return None
        kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
        parameters = [
            inspect.Parameter(name, kinds[x.positional], default=x.default) for name, x in owner.fields().items()
        ]
        return inspect.Signature(parameters, __validate_parameters__=False)


@dataclass_transform(eq_default=False)
class Component:
    """The base of layers, costs, optimizers and the like. Annotated class attributes are its arguments."""

    kind: ClassVar[str]
    _names: ClassVar[tuple[str, ...]]
    config_keys: ClassVar[tuple[str, ...]] = ("typename", "args", "module")
    __signature__ = _ArgumentsAsSignature()

    def __init_subclass__(cls, abstract: bool = False, aliases: tuple[str, ...] = ()) -> None:
        if cls.module() != BUILT_IN and "__init__" in vars(cls):
            raise ConfigError(
                f"{cls.__name__} defines __init__, whose arguments could not be saved. Declare them as "
                "annotated class attributes (`size: int = 8`) and move the rest into setup()."
            )
        BASES.setdefault(cls.kind, cls)
        if not abstract and not cls.__name__.startswith("_"):
            short = cls.__name__ if cls.kind in NODES else cls.__name__.removesuffix(cls.kind.title())
            cls._names = cls.__name__, short, *aliases
            table = _built_in if cls.module() == BUILT_IN else _custom
            for name in cls._names:
                table[_key(cls.kind, name)] = cls

    def __init__(self, *args: object, **kwargs: object) -> None:
        names = [name for name, field in self.fields().items() if field.positional]
        if len(args) > len(names) or set(names[: len(args)]) & set(kwargs):
            raise ConfigError(f"{type(self).__name__} takes ({', '.join(names)}), each once")
        self._assign(dict(zip(names, args, strict=False)) | kwargs)

    @classmethod
    def from_arguments(cls, args: Mapping[str, object]) -> Self:
        """Make it from a mapping, so that an error can give the place in a file at which an argument stands."""
        made = cls.__new__(cls)
        cls._assign(made, args)
        return made

    def _assign(self, args: Mapping[str, object]) -> None:
        fields = self.fields()
        typename = type(self).__name__
        check_keys(args, typename, fields, [key for key in fields if fields[key].default is REQUIRED])
        for name, field in fields.items():
            with located(where(args, name)):
                setattr(self, name, read(args.get(name, field.default), field.hint, f"{typename}'s {name}"))
        self.setup()

    def setup(self) -> None:
        """Called once the arguments are set: check them against each other, or make child layers."""

    @classmethod
    def module(cls) -> str:
        """The module that must be imported for this class to be known."""
        return BUILT_IN if cls.__module__.partition(".")[0] == BUILT_IN else cls.__module__

    def overrides(self, method: str) -> bool:
        """Whether the method of that name is defined outside nnwrap, so that a fast path must not skip it."""
        return str(getattr(getattr(self, method), "__module__", "")).partition(".")[0] != BUILT_IN

    @classmethod
    @cache
    def fields(cls) -> dict[str, Field]:
        """The arguments by name, positional ones first."""
        hints = get_type_hints(cls, include_extras=True)
        found: dict[str, Field] = {}
        for base in reversed(cls.__mro__):
            positional = True
            for name, written in inspect.get_annotations(base).items():
                if written is KW_ONLY:
                    positional = False
                elif not name.startswith("_") and ClassVar not in (hints[name], get_origin(hints[name])):
                    if name in found and found[name].positional != positional:
                        del found[name]  # so that it takes its place in this class's order
                    found[name] = Field(hints[name], getattr(cls, name, REQUIRED), positional)
        return dict(sorted(found.items(), key=lambda item: not item[1].positional))

    @property
    def args(self) -> dict[str, Any]:
        """The value of every argument, by name."""
        return {name: getattr(self, name) for name in self.fields()}

    @classmethod
    def expand(cls, config: object) -> dict[str, Any]:
        """Turn the short forms `Name` and `{Name: args}` into the long one, `{"typename": Name, "args": args}`."""
        if isinstance(config, str):
            return {"typename": config}
        if isinstance(config, Mapping) and "typename" in config:
            return remarked(config, config)
        if isinstance(config, Mapping) and len(config) == 1:
            [(typename, args)] = config.items()
            return remarked({"typename": typename, "args": args}, config)
        hint = " Indent the arguments further than the name." if isinstance(config, Mapping) else ""
        forms = "`Name`, `Name: {arguments}` or `typename` and `args`"
        raise ConfigError(f"each {cls.kind} is written as {forms}, got {shown(config)}.{hint}")

    @classmethod
    def from_config(cls, config: object) -> Self:
        """Make a component from `Name`, `{Name: args}`, the long form or a class. An instance is returned as it is.

        An unknown name or a wrong argument raises `ConfigError`.
        """
        if isinstance(config, cls):
            return config
        if isinstance(config, type) and issubclass(config, cls):
            return config()
        with located(where(config)):
            long_form = cls.expand(config)
            check_keys(long_form, f"this {cls.kind}", cls.config_keys)
            with located(where(long_form, "typename")):
                made: Self = object.__new__(cls._class_of(long_form))
            args = long_form.get("args")
            scope = args.get("scope") if isinstance(args, Mapping) else None
            label = scope if scope and isinstance(scope, str) else type(made).__name__
            with located(None, label if cls.kind in ("node", "layer") else None):
                made._configure(long_form)
            return made

    @classmethod
    def _class_of(cls, config: Mapping[str, object]) -> type:
        try:
            return fetch(cls.kind, config["typename"], config.get("module"))
        except ConfigError as error:
            if substitute := on_missing.get():
                return substitute(BASES[cls.kind], config, error)
            raise

    def _configure(self, config: dict[str, Any]) -> None:
        self._assign({} if config.get("args") is None else config["args"])

    def to_config(self) -> dict[str, Any]:
        """The long form as plain data, with every default written out."""
        return {"typename": type(self).__name__, "module": self.module(), "args": plain(self.args)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.args.items())})"


def plain(value: object) -> Any:
    """A value as the dicts, lists and scalars that YAML and JSON can hold. Raises `ConfigError` if it has none."""
    if hasattr(value, "to_config"):
        return value.to_config()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(f"an argument of type {type(value).__name__} cannot be written to a file")


@cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points  # slow to import, and needed only for an unknown name

    for plugin in entry_points(group="nnwrap.plugins"):
        plugin.load()


def registered(kind: str, aliases: bool = False) -> dict[str, type[Component]]:
    """Every class of a kind by name, including those of installed plug-ins. `aliases` adds their other names."""
    _load_plugins()
    classes = [cls for (of, _), cls in (_built_in | _custom).items() if of == kind]
    if aliases:
        return {name: cls for cls in classes for name in cls._names}
    return {cls._names[0]: cls for cls in classes}


def is_hidden(name: str) -> bool:
    """Whether a user's class of any kind has this name, and so hides a built-in one."""
    return any(_key(kind, name) in _custom for kind in BASES)


def find(kind: str, name: object, module: object = None) -> type[Any] | None:
    """The class of that name, ignoring case and underscores, or None. The kind "node" spans those in `NODES`.

    With `module`, as saved files give it, only built-in classes or only users' are searched. Without, a user's wins.
    """
    kinds = NODES if kind == "node" else (kind,)
    keys = [_key(each, str(name)) for each in kinds]
    if module is None:
        tables = [_custom, _built_in]
    elif module == BUILT_IN:
        tables = [_built_in]
    else:
        tables = [_custom]
    return next((table[key] for table in tables for key in keys if key in table), None)


def fetch(kind: str, name: object, module: object = None) -> type[Any]:
    """As `find`, but it tries installed plug-ins too, and a miss raises `ConfigError`."""
    if not find(kind, name, module):
        _load_plugins()
    if found := find(kind, name, module):
        return found
    kinds = NODES if kind == "node" else (kind,)
    noun = "layer" if kind == "node" else kind
    if module not in (None, BUILT_IN):
        raise ConfigError(
            f"the custom {noun} {name!r} is not defined yet. Import its class first (it came from the module "
            f"{module!r}); on the command line, add --import FILE.py"
        )
    known = [typename for each in kinds for typename in registered(each, aliases=True)]
    own = f"If it is your own {noun}, import it first (--import FILE.py)."
    raise ConfigError(f"unknown {noun} {shown(name)}. {suggest(name, known)} {own}")
