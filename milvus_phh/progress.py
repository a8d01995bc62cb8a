"""Progress bars for long operations. They are shown only after the command line has enabled them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_is_enabled = False
_active_display: Progress | None = None


def enable_progress_bars() -> None:
    global _is_enabled
    _is_enabled = True


@contextmanager
def track_progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar while the block runs, and yield a function that sets its completed count.

    The function does nothing if progress bars are disabled, or if another bar is already active.
    """
    global _active_display
    if not _is_enabled or _active_display is not None:
        yield lambda completed_count: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task_id, _active_display = display.add_task(label, total=total), display
        try:
            yield lambda completed_count: display.update(
                task_id, completed=max(completed_count, display.tasks[0].completed)
            )
        finally:
            _active_display = None


def add_progress(row_count: int) -> None:
    """Advance the active progress bar, if any, by `row_count`. This reports progress within a slow batch."""
    if display := _active_display:
        display.advance(display.task_ids[0], row_count)
