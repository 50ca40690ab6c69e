"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(total: float) -> Iterator[Callable[[float], None]]:
    """Gives a function that moves the bar on. It is full when the block ends well."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as display:
        task = display.add_task("oddmul", total=total or 1)
        yield lambda amount: display.advance(task, amount)
        display.update(task, completed=total or 1)
