"""Deferred handling of SIGINT and SIGTERM, so that a run saves a checkpoint before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that records the first delivery of each stop signal. A second one calls the original handler."""
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()  # only the main thread may set handlers
    original_handlers = {
        number: handler
        for number in _STOP_SIGNALS
        if is_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def record_signal(number: int, _frame: object) -> None:
        received_signals.append(number)
        signal.signal(number, original_handlers[signal.Signals(number)])

    for number in original_handlers:
        signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)


def ignore_stop_signals(_worker_id: int) -> None:
    """Ignore the stop signals in a `DataLoader` worker, whose exit would abort the run before its checkpoint."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def make_signal_exception(number: int) -> BaseException:
    """Return the exception that is equivalent to the default action of signal `number`."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
