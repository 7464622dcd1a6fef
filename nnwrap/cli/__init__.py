"""The `nnwrap` command. Each module here adds some subcommands, and only handles arguments and printing."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from nnwrap.backends.distributed import LostWorkerError
from nnwrap.cli import compare, files, interchange, models, outputs, plot, profile, published, running, workers
from nnwrap.cli.common import import_files
from nnwrap.core.version import VERSION
from nnwrap.errors import Error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nnwrap",
        description="Train and run neural networks on TensorFlow, JAX, PyTorch or NumPy.",
        epilog="example: nnwrap train model.yaml --data train.npz --out model.h5",
    )
    parser.add_argument("--version", action="version", version=f"nnwrap {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (running, published, models, profile, files, compare, interchange, plot):
        module.add_commands(commands)
    return parser


def _run(args: argparse.Namespace) -> int:
    try:
        outputs.check(args)
        import_files(getattr(args, "imports", []))
        with outputs.claimed(args):
            return args.run(args) or 0
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError, MemoryError) as error:
        if isinstance(error, LostWorkerError) and workers.is_worker():
            return workers.lost_contact(error)
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input gives one message and no traceback."""
    args = _parser().parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    args.argv = sys.argv[1:] if argv is None else argv
    return workers.run_as_worker(lambda: _run(args)) if workers.is_worker() else _run(args)
