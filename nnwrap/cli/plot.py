"""The command that draws pictures: plot."""

import argparse

from nnwrap import storage
from nnwrap.cli import common
from nnwrap.errors import ConfigError, located
from nnwrap.reporting import plot_curves, plot_model
from nnwrap.training.loading import check


def _plot(args: argparse.Namespace) -> None:
    """Draw a model, or the training curves in a saved file. No framework is imported."""
    if not args.curves:
        plot_model(check(args.model, common.given_settings(args)), args.out)
    elif args.settings:
        raise ConfigError("--set fills a model's placeholders, so it has no use with --curves")
    else:
        common.check_saved(args.model, "training history")
        with located(args.model):
            history = storage.read_metadata(args.model)["state"].get("history")
            if not history:
                raise ConfigError("it has no training history, since it was saved before an epoch of fit had ended")
        plot_curves(history, args.out)
    common.note(f"saved {args.out}")


def add_commands(commands: common.Commands) -> None:
    """Add the subcommand `plot` to the parser."""
    examples = "model.yaml --out model.svg", "model.h5 --curves --out curves.png"
    parser = common.add_command(commands, "plot", _plot, *examples)
    common.add_model(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the .png, .svg or .pdf file to write")
    parser.add_argument("--curves", action="store_true", help="draw the loss and metrics by epoch instead")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
