"""The command that sets runs side by side: compare."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from nnwrap.cli import common
from nnwrap.cli.printing import print_table
from nnwrap.errors import Error
from nnwrap.reporting.common import one_line
from nnwrap.reporting.comparison import best_first, compared
from nnwrap.reporting.curves import draw_runs
from nnwrap.reporting.runs import Run, read_run

_Row = Mapping[str, Any]
_Column = tuple[str, list[Any]]  # its heading and its cells

_LONGEST_LIST = 60  # characters; --json has the whole of it


def _readable_runs(paths: Sequence[str]) -> list[Run]:
    """One bad file among many is reported, and does not hide the rest."""
    runs = []
    for path in paths:
        try:
            runs.append(read_run(path))
        except (Error, OSError) as error:
            common.note(one_line(f"error: {error}"))
    return runs


def _written(value: object) -> str | None:
    """A setting with all its digits, since two that differ must not look alike."""
    if not isinstance(value, list):
        return None if value is None else str(value)
    text = f"[{', '.join(map(str, value))}]"
    return text if len(text) <= _LONGEST_LIST else f"{text[: _LONGEST_LIST - 3]}..."


def _outcome_columns(rows: Sequence[_Row]) -> list[_Column]:
    """The seed and the size where they differ, the epochs, and the results."""
    columns: list[_Column] = []
    for name in ("seed", "parameters"):
        if len({row[name] for row in rows} - {None}) > 1:
            columns.append((name, [row[name] for row in rows]))
    columns.append(("epochs", [row["epochs"] for row in rows]))
    if any(row["results_epoch"] not in (None, row["epochs"]) for row in rows):
        columns.append(("results of", [row["results_epoch"] for row in rows]))
    for name in dict.fromkeys(name for row in rows for name in row["results"]):
        columns.append((name, [row["results"].get(name) for row in rows]))
    return columns


def _columns(rows: Sequence[_Row]) -> list[_Column]:
    outcomes = _outcome_columns(rows)
    taken = {"file", *(name for name, _ in outcomes)}
    options: list[_Column] = []
    for group in ("train", "settings"):  # in this order, so that an option keeps its name if a setting has it too
        found = []
        for name in rows[0][group]:
            values = [row[group][name] for row in rows]
            if (name, values) not in outcomes:  # as `epochs` is, unless a run stopped early
                found.append((f"{group}.{name}" if name in taken else name, list(map(_written, values))))
        options = found + options
        taken.update(rows[0][group])
    return [("file", [row["file"] for row in rows]), *options, *outcomes]


def _print_rows(rows: Sequence[_Row]) -> None:
    headings, cells = zip(*_columns(rows), strict=True)
    print_table(headings, list(zip(*cells, strict=True)))
    for row in rows:
        for note in row["notes"]:
            common.note(one_line(f"{row['file']}: {note}"))


def _compare(args: argparse.Namespace) -> int:
    """Tabulate saved runs: what differs between them, and their results. No model is built.

    The results are those of the weights in each file: the last epoch's, or the best one's if early stopping
    restored it. A file that cannot be read is reported and left out, and the exit status is then 1.
    """
    runs = _readable_runs(args.files)
    if not runs:
        return 1
    if args.sort is not None:
        runs = best_first(runs, args.sort)
    if "out" in args:
        draw_runs(runs, args.out)
        common.note(f"saved {args.out}")
    if args.json:
        common.print_json(compared(runs))
    else:
        _print_rows(compared(runs))
    return 0 if len(runs) == len(args.files) else 1


def add_commands(commands: common.Commands) -> None:
    """Add the subcommand `compare` to the parser."""
    examples = "a.h5 b.h5", "runs/*.h5 --sort val_loss --plot runs.png"
    parser = common.add_command(commands, "compare", _compare, *examples)
    parser.add_argument("files", nargs="+", metavar="FILE", help="a saved .h5 file")
    parser.add_argument("--sort", metavar="NAME", help="put the best by this result first, such as val_loss")
    parser.add_argument(  # named `out`, if it is given, so that the rules for output files hold
        "--plot",
        "--out",
        dest="out",
        default=argparse.SUPPRESS,
        metavar="FILE",
        help="draw the runs' curves to this .png, .svg or .pdf file",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the picture if it exists")
    common.add_json(parser)
    common.add_imports(parser)
