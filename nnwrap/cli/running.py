"""The commands that run a model: train, evaluate and predict."""

import argparse
import os
import signal
from pathlib import Path

from nnwrap.cli import common, tables, workers
from nnwrap.core import settings
from nnwrap.core.fields import Count, read
from nnwrap.errors import ConfigError, listed, located
from nnwrap.reporting import TensorBoard, plot_confusion
from nnwrap.training import Callback, Checkpoint, Network, datafiles
from nnwrap.training.loading import as_written, check
from nnwrap.training.progress import worded

_DATA = (
    "for a model with a `data` section, a table (.csv, .tsv, .parquet, .jsonl, .xlsx) or a folder of images; for any "
    "other, a .npz or HDF5 file with arrays x and y, or a .npy file of x"
)


def _check_same_model(net: Network, args: argparse.Namespace) -> None:
    def written(each: Network) -> object:
        return each.model.to_config(), each.options.replaced({"epochs": 1}).to_config()

    fresh = as_written(args.model, common.given_settings(args), net)
    if fresh is None or written(fresh) != written(net) or args.seed not in (None, net.seed):
        raise ConfigError(
            f"{args.out} was trained with another model, `train` section or seed than this command gives. Give the "
            f"same, or to go on as it was, give {args.out} in place of {args.model} and leave out --set and --seed."
        )
    if fresh.options.epochs != net.options.epochs and args.epochs is None:
        args.epochs = fresh.options.epochs


def _train(args: argparse.Namespace) -> int | None:
    """Train a model and save it.

    The output is also saved as training goes, and on Ctrl-C or SIGTERM. --resume goes on from it exactly.
    """
    if read(args.workers, Count, "--workers") > 1 and not workers.is_worker():
        if not tables.to_learn_from(args):  # which each worker reads for itself
            check(args.model, common.given_settings(args))
        return workers.launch(args.argv, settings.chosen_backend(args.backend), args.workers)
    resuming = args.resume and os.path.exists(args.out)
    seed = None if resuming else args.seed
    table = None if resuming else tables.to_learn_from(args)
    net = common.load_network(
        args, args.out if resuming else None, seed=seed, debug=args.debug, data=table, verbose=not args.quiet
    )
    if resuming:
        _check_same_model(net, args)
    if args.reset_optimizer:
        net.reset_optimizer()
    given = {key: getattr(args, key) for key in ("epochs", "steps_per_epoch", "batch_size", "validation_split")}
    callbacks: list[Callback[Network]] = [Checkpoint(args.out, args.checkpoint_seconds)]
    callbacks += [TensorBoard(args.logdir)] if args.logdir and not net.rank else []
    validation = args.validation and tables.read_data(args.validation, args, net)
    x, y, weights = (
        (table, None, None) if table and not args.targets else tables.read_data(args.data, args, net, args.targets)
    )
    common.note(f"seed {net.seed}")
    previous = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    try:
        history = net.fit(
            x,
            y,
            sample_weight=weights,
            validation_data=validation,
            callbacks=callbacks,
            verbose=not args.quiet,
            resume=resuming,
            **{key: value for key, value in given.items() if value is not None},
        )
    except KeyboardInterrupt:
        change = "put --resume in place of --reset-optimizer in" if args.reset_optimizer else "add --resume to"
        common.note(f"stopped after step {net.step}. To go on from {args.out}, {change} the same command.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
        signal.signal(signal.SIGINT, interrupt)
    if not net.rank:
        if resuming and not history:
            common.note("the run had already finished. To train it longer, give a larger --epochs.")
        common.note(f"saved {args.out}")
        if args.json:
            common.print_json(history)
    return None


def _trained(args: argparse.Namespace) -> Network:
    common.check_saved(args.model, "trained parameters")
    return common.load_network(args)


def _evaluate(args: argparse.Namespace) -> None:
    """Print the loss and metrics of a saved model on some data."""
    net = _trained(args)
    x, y, weights = tables.read_data(args.data, args, net, args.targets)
    results = net.evaluate(x, y, sample_weight=weights, batch_size=args.batch_size)
    if args.json:
        common.print_json(results)
    else:
        print(worded(results))
    if args.out and not net.rank:
        plot_confusion(*net.confusion_matrix(x, y), args.out)
        common.note(f"saved {args.out}")


def _predict(args: argparse.Namespace) -> None:
    """Write a saved model's outputs for some data.

    From a table into a table, those are each target in its own words or units, and a probability for each class.
    """
    net = _trained(args)
    if net.rank:  # under a launcher, only the first worker writes
        return
    if net.encoding and Path(args.out).suffix.lower() not in datafiles.SUFFIXES:
        if args.tensor:
            raise ConfigError(f"--tensor writes arrays, so --out must end in {listed(datafiles.SUFFIXES)}")
        net.write_predictions(tables.opened(args.data, args), args.out, keep=args.keep, batch_size=args.batch_size)
    else:
        _predict_arrays(net, args)
    common.note(f"saved {args.out}")


def _predict_arrays(net: Network, args: argparse.Namespace) -> None:
    if args.keep:
        raise ConfigError("--keep copies a table's columns, so it needs a table as --data and as --out")
    outputs = {name: name for name in args.tensor} or None
    datafiles.check_writable(args.out, len(outputs or net.model_io.outputs))
    x = tables.opened(args.data, args) if net.encoding else datafiles.read_data(args.data, net, inputs_only=True)[0]
    with located(args.data):
        results = net.predict(x, outputs=outputs, batch_size=args.batch_size)
    datafiles.write_data(args.out, results)


def add_commands(commands: common.Commands) -> None:
    """Add train, evaluate and predict."""
    train = common.add_command(
        commands,
        "train",
        _train,
        "model.yaml --data cars.csv --out cars.h5",
        "model.yaml --data train.npz --out model.h5 --backend jax --seed 0",
        "model.yaml --data train.npz --out model.h5 --resume",
    )
    evaluate = common.add_command(
        commands,
        "evaluate",
        _evaluate,
        "model.h5 --data test.npz --backend numpy",
        "cars.h5 --data test.csv --confusion errors.png",
    )
    predict = common.add_command(
        commands,
        "predict",
        _predict,
        "cars.h5 --data new.csv --keep name --out answers.csv",
        "model.h5 --data x.npy --out logits.npy",
    )
    common.add_model(train, "a YAML model, or a saved .h5 file to train further")
    for parser in (evaluate, predict):
        parser.add_argument("model", help="a saved .h5 file")
        parser.set_defaults(settings=[])
        common.add_imports(parser)
    for parser in (train, evaluate, predict):
        parser.add_argument("--data", required=True, metavar="FILE", help=_DATA)
        parser.add_argument("--batch-size", type=int, metavar="N")
        common.add_backend(parser)
        tables.add_read_options(parser)
    for parser in (train, evaluate):
        parser.add_argument("--targets", metavar="FILE", help="a .npy file of y, when --data holds only x")
        common.add_json(parser)
    train.add_argument("--out", required=True, metavar="FILE", help="the .h5 file to write")
    predict.add_argument(
        "--out", required=True, metavar="FILE", help="the table, or the .npy, .npz or .h5 file, to write"
    )
    evaluate.add_argument(
        "--confusion", dest="out", metavar="FILE", help="draw the confusion matrix (.png, .svg or .pdf)"
    )
    for parser in (train, evaluate, predict):
        parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    predict.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy this column, such as an id"
    )
    predict.add_argument(
        "--tensor", action="append", default=[], metavar="NAME", help="write this layer's output instead"
    )
    start = train.add_mutually_exclusive_group()
    start.add_argument("--resume", action="store_true", help="go on from --out, if it exists")
    start.add_argument("--reset-optimizer", action="store_true", help="train a saved model with a fresh optimizer")
    train.add_argument("--epochs", type=int, metavar="N")
    train.add_argument("--steps-per-epoch", type=int, metavar="N", help="default: one pass through the data")
    train.add_argument("--seed", type=int, metavar="N", help="default: a fresh one, which is printed and saved")
    train.add_argument("--validation", metavar="FILE", help="data to evaluate on after each epoch")
    train.add_argument(
        "--validation-split", type=float, metavar="FRACTION", help="hold out this much of --data instead"
    )
    train.add_argument(
        "--checkpoint-seconds", type=float, default=60, metavar="S", help="how often to save (default: 60)"
    )
    train.add_argument("--workers", type=int, default=1, metavar="N", help="share each batch among N processes")
    train.add_argument("--logdir", metavar="DIR", help="write summaries for TensorBoard here")
    train.add_argument("--debug", action="store_true", help="stop at the first NaN, and name its layer")
    train.add_argument("--quiet", action="store_true", help="show no progress")
