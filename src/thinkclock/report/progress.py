"""A progress bar on stderr, with the time left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(total: int, noun: str, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call once for each finished item."""
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        noun,
        progress.TimeElapsedColumn(),
        "spent,",
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (shown and total),
    )
    with bar:
        task = bar.add_task(noun, total=total)
        yield lambda: bar.advance(task)
