"""Progress bars and log messages on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn


class ProgressDisplay:
    """Progress bars and log messages. If standard error is not a terminal, only the messages are written."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._training_task_id = progress.add_task("", total=1, visible=False)

    def log_message(self, message: str) -> None:
        """Print `message` verbatim above the progress bars."""
        self._progress.console.print(message, soft_wrap=True, markup=False, emoji=False, highlight=False)

    def update_step(self, step: int, progress: float) -> None:
        """Update the training bar to `step` and to `progress`, a fraction in [0, 1]."""
        self._progress.update(self._training_task_id, completed=progress, description=f"Step {step}", visible=True)

    @contextmanager
    def track_progress(self, description: str, total: int) -> Iterator[Callable[[], None]]:
        """Show a bar of `total` items labelled `description`, and yield a callback that advances it by one."""
        task_id = self._progress.add_task(description, total=total)
        yield partial(self._progress.advance, task_id)
        self._progress.remove_task(task_id)


@contextmanager
def open_progress_display(*, quiet: bool = False) -> Iterator[ProgressDisplay]:
    """Yield a display on standard error. With `quiet`, it writes nothing."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    console = Console(stderr=True, quiet=quiet)
    with Progress(*columns, console=console, refresh_per_second=1, transient=True) as progress:
        yield ProgressDisplay(progress)
