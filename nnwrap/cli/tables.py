"""The arguments and the reports of commands that read tables."""

import argparse
from typing import Any

from nnwrap.cli import common
from nnwrap.cli.printing import print_line, print_table
from nnwrap.data import review
from nnwrap.data.readers import Reader, open_table
from nnwrap.data.readers.reader import ReadOptions
from nnwrap.errors import ConfigError
from nnwrap.training import Network, datafiles, load
from nnwrap.training.loading import needs_data

_OPTIONS = {
    "separator": ("CHAR", "between the cells of a CSV file"),
    "encoding": ("NAME", "of a text file, such as cp1252 (default: UTF-8)"),
    "sheet": ("NAME", "of a workbook"),
    "decimal": ("MARK", "'.' or ','"),
    "date_order": ("ORDER", "dmy, mdy or ymd"),
}


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """What a table may leave open about itself."""
    group = parser.add_argument_group("reading tables (needed only where a message asks for one)")
    for name, (metavar, text) in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)


def opened(path: str, args: argparse.Namespace) -> Reader:
    """The table at a path, with the arguments' options."""
    return open_table(path, **{name: getattr(args, name) for name in ReadOptions.fields()})


def to_learn_from(args: argparse.Namespace) -> Reader | None:
    """The table of --data, if the model is a file with a `data` section."""
    return opened(args.data, args) if args.data and needs_data(args.model, common.given_settings(args)) else None


def read_data(path: str, args: argparse.Namespace, net: Network, targets: str | None = None) -> tuple[Any, Any, Any]:
    """(x, y, sample_weight) for a network: a table if it has an encoding, and else arrays."""
    if net.encoding is None:
        return datafiles.read_data(path, net, targets)
    if targets is not None:
        raise ConfigError("the targets are the table's own columns, so leave out --targets")
    return opened(path, args), None, None


def checked(args: argparse.Namespace) -> tuple[Network, dict[str, Any]]:
    """The network of a model file and --data, and a report on that table. Any fault that would stop a fit is raised."""
    net = load(args.model, "numpy", 0, common.given_settings(args), data=opened(args.data, args), verbose=False)
    draft, encoding = net.train_state.draft, net.tables.encoding
    assert draft is not None
    sizes = net.trainer.rehearse(draft.survey.reader)
    return net, {
        "rows": len(draft.survey.table),
        "training": sizes[0],
        "validation": sizes[1],
        "columns": review.column_roles(encoding, net.tables.used_inputs),
        "placeholders": encoding.placeholders(),
        "warnings": list(review.suspicions(encoding, draft.survey.table)),
    }


def print_report(report: dict[str, Any], units: str) -> None:
    """What `checked` has found. The model trains on `units`: rows or windows."""
    rows, training, validation = (f"{report[key]:,}" for key in ("rows", "training", "validation"))
    print(f"{rows} rows: {training} {units} to train on, and {validation} to validate on\n")
    print_table(["column", "role", "kind", "details"], [list(row.values()) for row in report["columns"]])
    print_line(", ".join(f"{{{name}}} is {size}" for name, size in report["placeholders"].items()))
    for warning in report["warnings"]:
        print_line(f"warning: {warning}")
    print()
