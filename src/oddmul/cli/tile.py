"""`oddmul tile`: its arguments and its table."""

from __future__ import annotations

import argparse
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from oddmul.onnx import NodePlan

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def _byte_count(text: str) -> int:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not parts or parts[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it as 65536, 100MB or 128MiB")
    return int(float(parts[1]) * _UNITS[parts[2]])


def _pin(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not (name and size.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a size; write it as batch=1")
    return name, int(size)


_LIMITS: dict[str, tuple[Any, str]] = {
    "max_m": (int, "the most rows of a tile"),
    "max_n": (int, "the most columns of a tile"),
    "max_k": (int, "the most terms in a tile's sums"),
    "max_bytes": (_byte_count, "the most bytes in each operand and result of a tile, such as 128MiB"),
    "align_m": (int, "cut M only at multiples of this"),
    "align_n": (int, "cut N only at multiples of this"),
    "align_k": (int, "cut K only at multiples of this"),
    "max_fan_in": (int, "the most inputs of a Concat, and outputs of a Split"),
    "max_nodes": (int, "refuse a plan that needs more nodes than this (default 200000)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN.onnx", help="the model, which is never changed")
    parser.add_argument("target", metavar="OUT.onnx", nargs="?", help="external weights go to OUT.onnx.data")
    limits = parser.add_argument_group("limits")
    for name, (kind, meaning) in _LIMITS.items():
        limits.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=meaning)
    limits.add_argument(
        "--dim", type=_pin, action="append", default=[], metavar="NAME=N", help="pin a symbolic dimension (repeatable)"
    )
    limits.add_argument(
        "--node", action="append", metavar="PATTERN", help="cut only products with such a name (repeatable)"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
    mode.add_argument("--check", action="store_true", help="run both models in onnxruntime, and compare the outputs")
    parser.add_argument("--inputs", metavar="FILE.npz", help="inputs for --check, in place of random ones")


def printable(x: object) -> str:
    """Names come from the model's author, and must neither break a line nor steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(x))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _shape(sizes: Sequence[int | str]) -> str:
    """A symbolic dimension is named in the notes, since names would make every row too wide."""
    return " × ".join(str(size) if isinstance(size, int) else "?" for size in sizes)


def _table(plans: list[NodePlan]) -> list[str]:
    """The name comes last, so that however long it is, it stays in one piece to be copied."""
    rows = [("Operator", "M × N × K", "Tiles", "Largest tile", "Node")]
    for plan in plans:
        after = _shape(plan.tile_shape) if plan.cuts else "unchanged"
        rows.append((plan.op_type, _shape(plan.shape), f"{plan.tiles:,}", after, plan.name))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _read_inputs(path: str) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except (zipfile.BadZipFile, ValueError):
            raise ValueError(f"{path} does not hold named arrays; write it with np.savez") from None


def run(console: Console, options: argparse.Namespace) -> None:
    """Cut the matrix products of an ONNX model into tiles that fit given limits."""

    def say(line: str, style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    limits = {name: getattr(options, name) for name in _LIMITS} | {"dims": dict(options.dim), "nodes": options.node}
    if not (options.dry_run or options.target):
        raise ValueError("name the output, or pass --dry-run")
    if not options.dry_run and all(limits[f"max_{x}"] is None for x in ("m", "n", "k", "bytes")):
        raise ValueError("give a limit, such as --max-n 4096, or pass --dry-run to list the products")
    if options.inputs and not options.check:
        raise ValueError("--inputs is for --check; pass that too")
    inputs = _read_inputs(options.inputs) if options.inputs else None
    from oddmul import onnx

    for library in "onnx_ir", "onnx_shape_inference":  # their warnings run to pages, and what matters comes as a note
        logging.getLogger(library).setLevel(logging.CRITICAL)
    if options.dry_run:
        plans = onnx.plan(options.source, **limits)
    else:
        plans = onnx.tile_file(options.source, options.target, **limits)
    for number, line in enumerate(_table(plans) if plans else ()):
        say(line, "" if number else "bold")
    for note, count in Counter(note for plan in plans for note in plan.notes).items():
        say(f"In {_count(count, 'product')}, {note}.", "yellow")
    if any("is symbolic" in note for plan in plans for note in plan.notes):
        say("To have a symbolic dimension cut, pin it with --dim NAME=N.", "yellow")
    outcome = "Nothing was written" if options.dry_run else f"Wrote {options.target}"
    say(f"{_count(len(plans), 'product')} before, {sum(plan.tiles for plan in plans):,} after. {outcome}.")
    if options.check:
        for output, largest, scale in onnx.compare(options.source, options.target, inputs):
            say(f"Largest difference in {output}: {largest:.3g}, among values up to {scale:.3g}.")
