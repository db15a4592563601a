"""A progress bar on standard error: on a terminal only, for slow work only, and one at a time."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

DELAY_SECONDS = 0.5

_bar_lock = threading.Lock()


@contextmanager
def show_progress(total: int, *, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the completed count. The bar is erased at the end."""
    if not (enabled and sys.stderr and sys.stderr.isatty() and _bar_lock.acquire(blocking=False)):
        yield lambda completed_count: None
        return
    start = time.monotonic()

    @cache
    def create_bar() -> Callable[[int], None]:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = stack.enter_context(bar).add_task("Fitting", total=total)
        return lambda completed_count: bar.update(task, completed=completed_count)

    with ExitStack() as stack:
        stack.callback(_bar_lock.release)
        yield lambda count: create_bar()(count) if time.monotonic() - start > DELAY_SECONDS else None
