"""The `oddmul` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

import llvmlite.binding
from rich.console import Console
from rich.markup import escape
from rich.table import Table

import oddmul
from oddmul import demo
from oddmul.cli import tile
from oddmul.cpu import compile, target


def _info(console: Console, _: argparse.Namespace) -> None:
    """Show the processor, the chosen paths, the threads and the cache folder."""
    machine, folder = target.current(), compile.cache_folder()
    rows, vectors = machine.tile()
    missing = sorted(target.FAMILIES[machine.name].features - machine.features)
    facts = {
        "oddmul": f"{oddmul.__version__}, with LLVM {'.'.join(map(str, llvmlite.binding.llvm_version_info))}",
        "Processor": f"{target.processor()} ({machine.triple})",
        "Kernels": f"{machine.name}: {machine.registers} registers of {8 * machine.vector_bytes} bits"
        + (f"; slow, since this processor lacks {', '.join(missing)}" if missing else ""),
        "±1, Hamming, Tanimoto": "popcount of bit pairs" if machine.popcount_bytes else "table lookups of nibbles",
        "GF(2)": f"{'GFNI' if machine.affine else 'Four Russians'} or row sums, and Strassen-Winograd when large",
        "Boolean": "Four Russians or row sums",
        "Semirings": f"register tiles of {rows} rows by {vectors} vectors",
        "Threads": str(oddmul.get_num_threads()),
        "Cache": f"{folder} ({len(list(folder.glob('*.kernel')))} kernels)" if folder else "none; set ODDMUL_CACHE_DIR",
    }
    for name, fact in facts.items():
        console.print(f"[bold]{name:23}[/]{escape(fact)}", soft_wrap=True)


def _demo(console: Console, _: argparse.Namespace) -> None:
    """Solve a small problem with each product, check it against NumPy, and compare the times."""
    table = Table("Problem", "Answer", box=None, caption="Every result was checked against NumPy's.")
    for heading in "oddmul", "NumPy", "Faster":
        table.add_column(heading, justify="right", no_wrap=True)
    with console.status("Compiling and solving"):
        for outcome in demo.run():
            times = (f"{seconds * 1e3:,.1f} ms" for seconds in (outcome.seconds, outcome.numpy_seconds))
            problem = f"[bold]{outcome.function}[/]\n{outcome.title}"
            table.add_row(problem, outcome.answer, *times, f"[green]{outcome.numpy_seconds / outcome.seconds:.1f}x[/]")
    console.print(table)


def _stop(number: int, _: object) -> None:
    sys.exit(128 + number)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="oddmul", description=oddmul.__doc__)
    parser.add_argument("--version", action="version", version=oddmul.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run in ("demo", _demo), ("info", _info), ("tile", tile.run):
        commands.add_parser(name, help=run.__doc__, description=run.__doc__).set_defaults(run=run)
    tile.add_arguments(commands.choices["tile"])
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    options = parser.parse_args(arguments)
    before = signal.signal(signal.SIGTERM, _stop)  # by unwinding, which removes unfinished files
    try:
        options.run(Console(highlight=False), options)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        sys.exit(f"oddmul: {tile.printable(named or str(error) or 'out of memory')}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, before)
