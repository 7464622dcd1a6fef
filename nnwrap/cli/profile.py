"""The profile command."""

import argparse

from nnwrap.cli import common
from nnwrap.core.fields import Count, read
from nnwrap.reporting.profiling import profile
from nnwrap.training.timing import made_up_batch


def _profile(args: argparse.Namespace) -> None:
    """Print each layer's time and memory in a training step, forward and backward, on made-up data.

    "kept" is what a layer's forward pass holds until its backward pass; "backward" is what that needs at one time.
    """
    net = common.load_network(args)
    size = read(args.batch_size, Count | None, "--batch-size") or net.options.batch_size
    rows = profile(net, made_up_batch(net, size, read(args.length, Count, "--length")), args.seconds)
    rows = [row for row in rows if row.depth <= (read(args.depth, Count | None, "--depth") or row.depth)]
    if args.json:
        return common.print_json([row._asdict() for row in rows])
    whole = rows[0].forward_time + rows[0].backward_time
    lines = [("layer", "type", "forward ms", "backward ms", "share", "kept MB", "backward MB")]
    for row in [*rows[1:], rows[0]]:
        times = f"{row.forward_time * 1e3:.3f}", f"{row.backward_time * 1e3:.3f}"
        share = f"{(row.forward_time + row.backward_time) / whole:.0%}"
        memory = f"{row.kept_bytes / 1e6:.2f}", f"{row.backward_bytes / 1e6:.2f}"
        lines.append(
            ("  " * (row.depth - 1) + (row.scope or f"all, for {size} rows"), row.type, *times, share, *memory)
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(line)))


def add_commands(commands: common.Commands) -> None:
    """Add profile."""
    parser = common.add_command(commands, "profile", _profile, "model.yaml", "model.h5 --batch-size 8 --depth 1")
    common.add_model(parser)
    common.add_backend(parser)
    common.add_json(parser)
    common.add_made_up_data(parser)
    parser.add_argument("--depth", type=int, metavar="N", help="of the layers inside layers to show (default: all)")
