"""Arguments that several commands share."""

import argparse
import importlib.util
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnwrap.core import settings
from nnwrap.errors import ConfigError, Error
from nnwrap.graph import nested
from nnwrap.models.parser import parse
from nnwrap.session import Session
from nnwrap.storage import foreign_kind
from nnwrap.training import Network, load
from nnwrap.training.loading import is_saved

Commands = Any  # what ArgumentParser.add_subparsers returns


def add_command(
    commands: Commands, name: str, run: Callable[..., int | None], *examples: str
) -> argparse.ArgumentParser:
    """A subcommand, described by the docstring of the function that runs it."""
    text = "\n".join(line.strip() for line in (run.__doc__ or "").splitlines())
    epilog = "\n  ".join(["examples:", *(f"nnwrap {name} {example}" for example in examples)])
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=text.partition("\n")[0],
        description=text,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    return parser


def add_imports(parser: argparse.ArgumentParser) -> None:
    """--import."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE.py",
        help="run this file first, for its custom layers",
    )


def add_model(parser: argparse.ArgumentParser, what: str = "a YAML model or a saved .h5 file") -> None:
    """The model argument, with --set and --import."""
    parser.add_argument("model", help=what)
    parser.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="fill a placeholder, such as encoder.width=64",
    )
    add_imports(parser)


def add_backend(parser: argparse.ArgumentParser) -> None:
    """--backend and --device."""
    parser.add_argument("--backend", help=f"{', '.join(settings.ALL_BACKENDS)} (default: the first installed)")
    parser.add_argument("--device", help="cpu, gpu or gpu:N (default: a GPU if there is one)")


def add_made_up_data(parser: argparse.ArgumentParser) -> None:
    """The sizes of the batch that a command times, and for how long."""
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: the model's")
    parser.add_argument("--length", type=int, default=32, metavar="N", help="of other unknown axes (default: 32)")
    parser.add_argument("--seconds", type=float, default=1, metavar="S", help="for each timing (default: 1)")


def add_json(parser: argparse.ArgumentParser) -> None:
    """--json."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def print_json(value: object) -> None:
    """Strict JSON, with null for a number that is not finite."""
    print(json.dumps(nested.mapped(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, value)))


def note(message: str) -> None:
    """A line for the person watching, kept out of the output that a script reads."""
    print(message, file=sys.stderr, flush=True)


def import_files(paths: Sequence[str]) -> None:
    """Run the user's Python files, each as a module named after it."""
    for path in map(Path, paths):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        if not spec or not spec.loader or not path.is_file():
            raise ConfigError(f"--import needs a Python file, and {path} is not one")
        sys.path.append(str(path.parent))
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        spec.loader.exec_module(module)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The values of --set, read as YAML."""
    values = {}
    for name, equals, text in (each.partition("=") for each in args.settings):
        if not equals:
            raise ConfigError(f"--set takes NAME=VALUE, got {name!r}")
        values[name.strip()] = parse(os.fsencode(text), f"--set {name}")[0]
    return values


@contextmanager
def quiet_start() -> Iterator[None]:
    """Keep what frameworks write to standard error as they start, unless they fail in a way of their own."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    saved, unexplained = os.dup(2), False
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            yield
        except Exception as error:
            unexplained = not isinstance(error, Error)
            raise
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            if unexplained:
                noise.seek(0)
                os.write(2, noise.read())


def open_session(args: argparse.Namespace) -> Session:
    """Start the backend that the arguments name, and join the other workers if there are any."""
    with quiet_start():
        return Session(args.backend, device=args.device)


def load_network(args: argparse.Namespace, path: str | None = None, **options: Any) -> Network:
    """The network that the arguments name. Says which backend and device it is on."""
    backend = open_session(args).backend
    given = {} if path else given_settings(args)
    net = load(path or args.model, backend.name, settings=given, device=backend.device, **options)
    workers = f", {net.session.process_group.size} workers" if net.session.process_group else ""
    if not net.rank:
        note(f"backend {backend.name}, device {backend.device}{workers}")
    return net


def check_saved(path: str, lacking: str) -> None:
    """Refuse a file that is not a saved network. `lacking` is what the command needs and a YAML model has not."""
    advice = "Give the .h5 file that `nnwrap train` wrote."
    if kind := foreign_kind(path):
        raise ConfigError(f"{path} looks like {kind}. {advice}")
    if os.path.exists(path) and not is_saved(path):
        raise ConfigError(f"{path} has no {lacking}. {advice}")


def check_output(path: str, overwrite: bool = True, hint: str = "") -> None:
    """Refuse, before any work is done, a path that cannot or should not be written."""
    target = Path(os.path.realpath(path))
    if (target.exists() and not target.is_file()) or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ConfigError(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    if target.exists() and not overwrite:
        raise ConfigError(f"{path} exists. Pass --overwrite to replace it{hint}.")
