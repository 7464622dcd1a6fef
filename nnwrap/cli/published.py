"""The commands for published and generative models: generate and quantize."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from nnwrap.cli import common
from nnwrap.errors import ConfigError
from nnwrap.generation.sampling import Generation
from nnwrap.storage.contents import CONTROL
from nnwrap.training import Network, load, pretrained
from nnwrap.training.loading import is_saved

_MODEL = "a saved .h5 file, or a published model's name or folder"


def _network(name: str, backend: str, **options: Any) -> Network:
    if not (Path(name).is_file() or Path(name).suffix.lower() in (".h5", ".hdf5", ".yaml", ".yml")):
        return pretrained(name, backend, **options)
    common.check_saved(name, "trained parameters")
    if options.pop("adapter", None):
        raise ConfigError("--adapter needs the name or the folder of its published base")
    return load(name, backend, **options)


def _prompt(args: argparse.Namespace) -> object:
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    if args.ids:
        if not all(word.isdecimal() for word in text.replace(",", " ").split()):
            raise ConfigError(f"with --ids, the prompt is whole numbers, such as '5 17 3'; got {text!r:.60}")
        return [int(word) for word in text.replace(",", " ").split()] or [[]]
    if not (args.chat or args.system):
        return text
    return [{"role": "system", "content": args.system}] * bool(args.system) + [{"role": "user", "content": text}]


def _generate(args: argparse.Namespace) -> None:
    """Print what a model writes after a prompt, as it comes. For Whisper, the prompt is a sound file."""
    options = {name: getattr(args, name) for name in Generation.fields()}
    options["stop"] = [int(stop) if args.ids and stop.isdecimal() else stop for stop in args.stop]
    Generation.from_config(options)
    prompt, backend = _prompt(args), common.open_session(args).backend
    net = _network(args.model, backend.name, device=backend.device, adapter=args.adapter)
    if args.json:
        print(json.dumps(net.generate(prompt, **options)))
        return
    for piece in net.generate(prompt, stream=True, **options):
        # A model's text must not steer the terminal.
        shown = f"{piece} " if args.ids else CONTROL.sub(lambda mark: mark[0] * (mark[0] in "\n\t"), piece)
        print(shown, end="", flush=True)
    print()


def _quantize(args: argparse.Namespace) -> None:
    """Save a model with its matrices in int8, at about a quarter of the size. Any adapter is merged first."""
    if not is_saved(args.out):
        raise ConfigError(f"quantize writes an .h5 file. Pass that to `nnwrap export` to get {args.out}.")
    net = _network(args.model, "numpy")
    if net.options.lora:
        net.merge_lora()
    net.quantize("int8", args.weights or None, args.rounds_inputs)
    net.save(args.out, optimizer=False)
    common.note(f"saved {args.out} ({Path(args.out).stat().st_size / 1e6:,.1f} MB)")


def add_commands(commands: common.Commands) -> None:
    """Add generate and quantize."""
    parser = common.add_command(
        commands,
        "generate",
        _generate,
        'HuggingFaceTB/SmolLM2-135M-Instruct "Name three rivers." --chat',
        'model.h5 "Once upon a time" --temperature 0.8 --seed 0',
        "openai/whisper-tiny talk.wav",
    )
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("prompt", help="a text or a sound file, or - to read standard input")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--system", metavar="TEXT", help="a system message before that")
    parser.add_argument("--ids", action="store_true", help="the prompt and the result are token ids")
    parser.add_argument("--adapter", metavar="FILE", help="a LoRA adapter for the published model")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 256, or what fits")
    parser.add_argument("--temperature", type=float, metavar="T", help="sample (default: take the likeliest token)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this")
    parser.add_argument("--slide", action="store_true", help="past the model's last position, forget the oldest tokens")
    parser.add_argument("--language", metavar="CODE", help="of the sound, such as de (default: detected)")
    parser.add_argument("--translate", action="store_true", help="write the sound down in English")
    common.add_backend(parser)
    common.add_json(parser)
    common.add_imports(parser)

    parser = common.add_command(
        commands,
        "quantize",
        _quantize,
        "model.h5 --out small.h5",
        "sentence-transformers/all-MiniLM-L6-v2 --out small.h5",
    )
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("--weights", action="append", default=[], metavar="PATTERN", help="default: every matrix")
    parser.add_argument(
        "--rounds-inputs", action=argparse.BooleanOptionalAction, help="default: unless the model has causal attention"
    )
    parser.add_argument("--out", required=True, metavar="FILE")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    common.add_imports(parser)
