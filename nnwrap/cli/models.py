"""The commands that look at models and at this installation: check, schema, bench, backends and average."""

import argparse
import json
import math
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from nnwrap import storage
from nnwrap.backends import open_backend
from nnwrap.cli import common, tables
from nnwrap.core import settings
from nnwrap.core.fields import Count, read
from nnwrap.data.section import DataSection
from nnwrap.graph import nested
from nnwrap.models import table
from nnwrap.models.schema import model_schema
from nnwrap.parameters.arithmetic import average_files
from nnwrap.training.loading import check, load
from nnwrap.training.options import Train
from nnwrap.training.timing import time_network


def _check(args: argparse.Namespace) -> None:
    """Check a model, and print its layers, shapes and parameter counts. No framework is imported.

    With --data, it shows how each column is read too, and points out an id or a column that gives the target away.
    """
    net, report = tables.checked(args) if args.data else (None, {})
    models = net.model if net else check(args.model, common.given_settings(args))
    if args.json:
        described = nested.mapped(table.describe, models)
        return common.print_json(described | {"data": report} if net else described)
    if net:
        tables.print_report(report, "windows" if net.tables.encoding.section.window else "rows")
    trained = net.get_parameters_to_train() if net else None
    print("\n\n".join(f"{key}\n{table.as_text(model, trained)}".strip() for key, model in nested.paths(models).items()))


def _schema(args: argparse.Namespace) -> None:
    """Print the JSON Schema of model files, for completion in an editor."""
    print(json.dumps(model_schema(Train, DataSection), indent=1))


def _installed() -> list[str]:
    can_predict = find_spec("onnxruntime") and find_spec("onnx")
    return settings.installed_backends() + (["onnxruntime"] if can_predict else [])


def _backends(args: argparse.Namespace) -> None:
    """List the backends that are installed, and their devices."""
    found: dict[str, Any] = {}
    for name in _installed():
        with common.quiet_start():
            backend = open_backend(name)
        devices = ["cpu", *(f"gpu:{i}" for i in range(backend.count_gpus()))]
        version = metadata.version(metadata.packages_distributions()[name][0])
        found[name] = {"version": version, "devices": devices, "default": name == settings.get_backend()}
    if args.json:
        return common.print_json(found)
    for name in settings.ALL_BACKENDS:
        if row := found.get(name):
            print(f"{name:12}{row['version']:14}{', '.join(row['devices'])}{'  (default)' * row['default']}")
        else:
            print(f'{name:12}not installed: pip install ".[{name}]"')


def _bench(args: argparse.Namespace) -> None:
    """Time a model on each installed backend, on made-up data, and name the fastest."""
    found = {}
    for name in args.backend or _installed():
        if name == "onnxruntime" and not args.backend and str(args.device or "cpu").lower() != "cpu":
            continue
        with common.quiet_start():
            net = load(args.model, name, 0, common.given_settings(args), args.device)
            rows = read(args.batch_size, Count | None, "--batch-size") or net.options.batch_size
            found[name] = time_network(net, rows, read(args.length, Count, "--length"), args.seconds)
        common.note(f"timed {name} on {net.session.backend.device}, {rows} rows a batch")
    calls = [call for call in ("train_step", "predict") if any(call in times for times in found.values())]
    fastest = {call: min(found, key=lambda name: found[name].get(call, math.inf)) for call in calls}
    if args.json:
        return common.print_json({"seconds": found, "fastest": fastest})
    print(f"{'ms':12}" + "".join(f"{call:>12}{'first':>9}" for call in calls))
    for name, times in found.items():
        cells = {
            call: f"{times[call] * 1e3:12.3f}{times['first_' + call] * 1e3:9.0f}" for call in calls if call in times
        }
        print(f"{name:12}" + "".join(cells.get(call, f"{'-':>12}{'-':>9}") for call in calls))
    print("fastest: " + ", ".join(f"{name} for {call}" for call, name in fastest.items()))


def _average(args: argparse.Namespace) -> None:
    """Average the parameters of saved files. The result has the first one's model, and no optimizer state."""
    storage.write_file(args.out, average_files(args.files, args.weights))


def add_commands(commands: common.Commands) -> None:
    """Add check, schema, bench, backends and average."""
    parser = common.add_command(
        commands, "check", _check, "model.yaml --set n_classes=100", "model.yaml --data cars.csv"
    )
    common.add_model(parser)
    parser.add_argument("--data", metavar="TABLE", help="for a model with a `data` section")
    tables.add_read_options(parser)
    common.add_json(parser)
    common.add_imports(common.add_command(commands, "schema", _schema, "> nnwrap.schema.json"))
    parser = common.add_command(commands, "bench", _bench, "model.yaml", "model.h5 --batch-size 1")
    common.add_model(parser)
    common.add_json(parser)
    parser.add_argument("--backend", action="append", help="time only this one (may be repeated)")
    parser.add_argument("--device", help="cpu, gpu or gpu:N")
    common.add_made_up_data(parser)
    common.add_json(common.add_command(commands, "backends", _backends, "--json"))
    parser = common.add_command(
        commands, "average", _average, "a.h5 b.h5 --out c.h5", "a.h5 b.h5 --weights 3 1 --out c.h5"
    )
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--weights", nargs="+", type=float, metavar="W", help="one for each file (default: equal)")
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
