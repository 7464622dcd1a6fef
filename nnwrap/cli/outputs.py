"""The rules for --out, which hold for every command that has one."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

from nnwrap.cli import common, workers
from nnwrap.errors import ConfigError
from nnwrap.storage.claims import claiming
from nnwrap.storage.writer import check_not_source
from nnwrap.training.datafiles import linked_files
from nnwrap.training.loading import is_saved

# Every other argument counts as a possible input, so that a new one is safe without being listed.
_NOT_INPUTS = ("out", "argv", "backend", "device", "tensor", "keep")
_DATA = ("data", "targets", "validation")


def check(args: argparse.Namespace) -> None:
    """Refuse an --out that is an input, that cannot be written, or that exists and was not to be replaced."""
    if getattr(args, "out", None) is None:
        return
    if os.path.isfile(args.out):
        _check_not_input(args)
        check_not_source(args.out)
    hint = ", or --resume to go on from it" if hasattr(args, "resume") else ""
    common.check_output(args.out, args.overwrite or getattr(args, "resume", False), hint)


@contextmanager
def claimed(args: argparse.Namespace) -> Iterator[None]:
    """Keep other runs away from --out for the length of the block."""
    if getattr(args, "out", None) is None or _rank(args):
        yield
        return
    with claiming(args.out, lock=not workers.is_worker()):  # with --workers, the launcher holds the lock
        check(args)  # another run may have finished since the first check
        yield


def _rank(args: argparse.Namespace) -> int:
    """This process's place among the workers, of which only the first writes. Only the backend knows it."""
    launcher = getattr(args, "workers", 1) != 1 and not workers.is_worker()
    group = common.open_session(args).process_group if hasattr(args, "backend") and not launcher else None
    return group.rank if group else 0


def _inputs(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Each file that the command may read, with the name of the argument that leads to it."""
    for name, value in vars(args).items():
        if name in _NOT_INPUTS:
            continue
        paths = value if isinstance(value, list) else [value]
        for path in paths:
            if isinstance(path, str) and os.path.isfile(path):
                yield name, path
                if name in _DATA:
                    yield from ((name, linked) for linked in linked_files(path))


def _check_not_input(args: argparse.Namespace) -> None:
    for name, path in _inputs(args):
        if not os.path.samefile(path, args.out):
            continue
        advice = "Choose another --out."
        if name == "model" and hasattr(args, "resume") and is_saved(path):
            if args.resume:
                continue
            advice = "Add --resume to go on with its run in place, or choose another --out."
        raise ConfigError(f"{args.out} exists and is not replaced: {path} is also an input of this command. {advice}")
