"""`python -m benchmarks [FAMILY ...]`: run the races and, with --publish, write them into the docs."""

import argparse
import importlib

from benchmarks import harness, report

FAMILIES = list(report.pages())


def lines(module, match):
    """A family either has `races()`, which yields them, or `table()`, which yields lines of its own."""
    if hasattr(module, "table"):
        yield from module.table(match) if module.__name__.endswith("sweep") else module.table()
        return
    yield report.HEADER
    yield from (report.row(harness.race(entry)) for entry in module.races() if match in entry.job)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FAMILIES)}; by default, all for the CPU"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--publish", action="store_true", help="rewrite the tables and the chart in docs/")
    choice.add_argument("--match", default="", help="run only the jobs whose name holds this text")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family is called {', '.join(unknown)}")
    for family in options.families or [name for name in FAMILIES if not name.startswith("gpu_")]:
        table = []
        for line in lines(importlib.import_module(f"benchmarks.{family}"), options.match):
            print(line, flush=True)
            table.append(line)
        if options.publish:
            report.publish(family, "\n".join(table))
    if options.publish:
        report.draw()


main()
