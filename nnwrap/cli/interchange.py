"""The commands that cross to other tools: import and export."""

import argparse
from pathlib import Path

from nnwrap import interchange
from nnwrap.cli import common
from nnwrap.errors import ConfigError
from nnwrap.training import load
from nnwrap.training.loading import is_saved, network_of


def _parse_renames(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise ConfigError(f"--rename takes OLD=NEW, got {pair!r}")
    return dict(pair.split("=", 1) for pair in pairs)


def _import(args: argparse.Namespace) -> None:
    """Save a Keras model (.keras), or a model with weights from PyTorch (.safetensors) or luchador, as one file."""
    common.check_output(args.out, args.overwrite)
    if Path(args.out).suffix.lower() in (".onnx", ".safetensors"):
        raise ConfigError(f"import writes an .h5 file. Pass that to `nnwrap export` to get {args.out}.")
    if args.weights is None:
        _import_keras(args)
    else:
        _import_weights(args)


def _import_keras(args: argparse.Namespace) -> None:
    if Path(args.model).suffix.lower() in (".yaml", ".yml", ".json"):
        raise ConfigError(f"name the weights to import after {args.model}. Only a .keras file needs none.")
    flags = {"--set": args.settings, "--rename": args.rename, "--skip": args.skip, "--in-out": args.in_out}
    flags |= {"--source-format": args.source_format, "--origin": args.origin, "--partial": args.partial}
    if given := [flag for flag, value in flags.items() if value]:
        raise ConfigError(f"a Keras model is imported whole, so leave out {' and '.join(given)}")
    imported = interchange.from_keras(args.model, logits=args.logits)
    network_of(imported, backend="numpy", seed=args.seed).save(args.out)
    print(imported)


def _import_weights(args: argparse.Namespace) -> None:
    if args.logits:
        raise ConfigError("--logits is for a Keras model, which is imported without a file of weights")
    if interchange.is_keras(args.weights):
        raise ConfigError(f"{args.weights} holds its own model. Run: nnwrap import {args.weights} --out {args.out}")
    net = load(args.model, "numpy", seed=args.seed, settings=common.given_settings(args))
    rename = _parse_renames(args.rename)
    strict = not args.partial
    if is_saved(args.weights):
        if args.in_out or args.source_format:
            raise ConfigError("--in-out and --source-format are for PyTorch's weights, not for HDF5 files")
        report = net.load_parameters(args.weights, origin=args.origin, rename=rename, skip=args.skip, strict=strict)
        if strict and not rename and not args.skip:  # the same model, so its training can go on
            net.restore(args.weights, origin=args.origin)
    elif args.origin:
        raise ConfigError("--origin is for luchador's HDF5 files")
    else:
        options = {"skip": args.skip, "in_out": args.in_out, "source_format": args.source_format or "NCHW"}
        report = net.import_torch(args.weights, rename=rename, strict=strict, **options)
    if not report.loaded:
        raise ConfigError(f"{args.model} has no parameters, so nothing would be imported.\n{report}")
    net.save(args.out)
    print(report)


def _export(args: argparse.Namespace) -> None:
    """Write a saved network as ONNX (.onnx), or its parameters as .safetensors. No framework is needed.

    With --pretrained, --out is a new folder, for its published layer in the publisher's names and layouts.
    """
    common.check_output(args.out, args.overwrite)
    if args.pretrained:
        common.check_saved(args.model, "trained parameters")
        load(args.model, "numpy").export_pretrained(args.out)
        return
    if interchange.is_keras(args.model) and not args.settings:  # without `load`, whose warning is about training
        network_of(interchange.from_keras(args.model), backend="numpy").export(args.out)
        return
    net = load(args.model, "numpy", seed=args.seed, settings=common.given_settings(args))
    net.export(args.out)
    if not is_saved(args.model):
        common.note(f"{args.model} holds no parameters, so {args.out} has untrained ones")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="for the parameters that no file gives")
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def add_commands(commands: common.Commands) -> None:
    """Add the subcommands `import` and `export` to the parser."""
    parser = common.add_command(
        commands,
        "import",
        _import,
        "model.keras --out model.h5",
        "model.yaml weights.safetensors --rename downsample=shortcut --out model.h5",
        "model.yaml old.h5 --origin theano --out model.h5",
    )
    common.add_model(parser, "a Keras 3 .keras file; or a YAML model or a saved .h5 file, to load the weights into")
    weights = parser.add_argument(
        "weights",
        metavar="[weights]",
        help="a PyTorch state dict as .safetensors (a file, an index or a folder), or an .h5 file",
    )
    weights.required = False  # with nargs="?", it could not stand after an option
    for flag, metavar, text in (
        ("--rename", "OLD=NEW", "replace a part of the file's names"),
        ("--skip", "PATTERN", "leave out these names of the file or the model, such as a new head"),
        ("--in-out", "PATTERN", "these matrices are stored as (in, out), as in GPT-2"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    parser.add_argument("--source-format", metavar="FORMAT", help="how the source flattens images (default: NCHW)")
    parser.add_argument("--origin", help="theano or tensorflow: the backend that wrote an untagged luchador file")
    parser.add_argument("--partial", action="store_true", help="only report the names that one side lacks")
    parser.add_argument("--logits", action="store_true", help="leave out a Keras model's final softmax or sigmoid")
    _add_output(parser)
    parser = common.add_command(
        commands, "export", _export, "model.h5 --out model.onnx", "model.h5 --out weights.safetensors"
    )
    common.add_model(parser, "a saved .h5 file")
    parser.add_argument("--pretrained", action="store_true", help="write a folder that transformers or timm loads")
    _add_output(parser)
