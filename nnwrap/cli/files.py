"""The commands that look at parameter files: `inspect` and `diff`."""

import argparse
import json

from nnwrap.cli.printing import print_line, print_table
from nnwrap.storage import diff_files, inspect_file
from nnwrap.storage.reports import DiffReport, FileReport

_INSPECT = """\
examples:
  nnwrap inspect digits.h5
  nnwrap inspect digits.h5 --json

The exit status is 1 if a checksum fails."""

_DIFF = """\
example:
  nnwrap diff run/save_100.h5 run/save_200.h5

The exit status is 0 if all arrays are the same bit for bit, and 1 if not."""


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommands `inspect` and `diff` to the parser."""
    for name, run, files, summary, epilog in [
        ("inspect", _inspect, ["file"], "show a file's tags, arrays, statistics and checksums", _INSPECT),
        ("diff", _diff, ["first", "second"], "compare the arrays of two files", _DIFF),
    ]:
        parser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for file in files:
            parser.add_argument(file, help="an HDF5 parameter file")
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
        parser.set_defaults(run=run)


def _inspect(args: argparse.Namespace) -> int:
    report = inspect_file(args.file)
    if args.json:
        _print_json(report)
    else:
        _print_file(report)
    return 1 if report["faults"] else 0


def _diff(args: argparse.Namespace) -> int:
    report = diff_files(args.first, args.second)
    if args.json:
        _print_json(report)
    else:
        _print_diff(report)
    return 0 if report["same"] else 1


def _print_file(report: FileReport) -> None:
    for name, value in [*report["tags"].items(), *report["state"].items()]:
        text = str(value)
        print_line(f"{name}: {text if len(text) <= 80 else text[:77] + '...'}")
    print_line(f"definition: {'none' if report['definition'] is None else 'stored'}")
    columns = ["shape", "dtype", "min", "max", "mean", "std", "nan", "inf", "checksum"]
    for part, rows in (("parameters", report["parameters"]), ("optimizer", report["optimizer"])):
        if rows:
            print_line("")
            print_table([part, *columns], [[name, *map(row.get, columns)] for name, row in rows.items()])
            print_line(f"arrays: {len(rows):,}, values: {sum(row['size'] for row in rows.values()):,}")
    for path, fault in report["faults"].items():
        print_line(f"DAMAGED: {path} {fault}")


def _print_diff(report: DiffReport) -> None:
    rows = [
        [name, _pair(*change["shapes"]), _pair(*change["dtypes"]), change["max_difference"]]
        for name, change in report["changed"].items()
    ]
    if rows:
        print_table(["changed", "shape", "dtype", "max difference"], rows)
    for side, names in (("first", report["only_in_first"]), ("second", report["only_in_second"])):
        for name in names:
            print_line(f"only in the {side}: {name}")
    if report["metadata"]:
        print_line(f"metadata that differs: {', '.join(report['metadata'])}")
    print_line(f"{'same' if report['same'] else 'different'}: {report['identical']} identical, {len(rows)} changed")


def _pair(first: object, second: object) -> str:
    return str(first) if first == second else f"{first} -> {second}"


def _print_json(report: FileReport | DiffReport) -> None:
    # Strict JSON has no NaN or Infinity, so they become strings.
    print(json.dumps(json.loads(json.dumps(report), parse_constant=str), indent=2))
