"""The package's loggers, a run's log file, and what a command shows in the terminal.

Messages go to the standard loggers under "manipt", which the calling program configures.
"""

import errno
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from .errors import ManiptError, ManiptWarning, escape_control_characters, format_one_line

logging.getLogger("manipt").addHandler(logging.NullHandler())

_run_log: ContextVar[logging.Handler | None] = ContextVar("run_log", default=None)
_is_command_running = threading.Event()


class _OutputAdapter(logging.LoggerAdapter[logging.Logger]):
    """Also writes each message to the current run's log file, and to a command's terminal.

    Those two are outputs of the run, which CoOp's parsers read, so a program's logging
    configuration must not be able to silence them.
    """

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if level >= logging.INFO:
            record = logging.LogRecord(self.name, level, "", 0, msg, args, None)
            terminal = _TERMINAL_HANDLER if _is_command_running.is_set() else None
            for handler in (_run_log.get(), terminal):
                if handler:
                    handler.handle(record)
        self.logger.log(level, msg, *args, **{"stacklevel": 2, **kwargs})


def get_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return `logging.getLogger(name)`, adapted to write to the current run's log file too."""
    return _OutputAdapter(logging.getLogger(name))


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `tqdm.write` keeps a progress bar below the text.
        tqdm.write(escape_control_characters(self.format(record)))
        sys.stdout.flush()


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # A full disk has to stop the run, and `logging` would only print it.


_TERMINAL_HANDLER = _TerminalHandler()


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the current thread's messages to the file `path` inside the block."""
    handler = _LogFileHandler(path, encoding="utf-8", errors="backslashreplace")
    with closing(handler), _run_log.set(handler):
        yield


def warn_python_caller(message: str) -> None:
    """Issue a ManiptWarning, unless a command is running, whose log has the same information."""
    if not _is_command_running.is_set():
        warnings.warn(message, ManiptWarning, stacklevel=2)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


_TERMINAL_HANDLER.addFilter(lambda _: _is_first_process())


def _ignore_worker_exits() -> None:
    """Ignore SIGCHLD: Slurm also signals data loader workers, and torch would report a crash."""
    if hasattr(signal, "SIGCHLD"):
        signal.signal(signal.SIGCHLD, lambda *_: None)


def _raise_keyboard_interrupt(*_: object) -> NoReturn:
    _ignore_worker_exits()
    raise KeyboardInterrupt


def _exit_interrupted() -> NoReturn:
    _ignore_worker_exits()
    print("interrupted; the same command continues from what was saved", file=sys.stderr)
    sys.exit(130)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM only after the block. Only the main thread receives them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _print_warnings() -> Iterator[None]:
    """Print each ManiptWarning as one line on standard error, without its source location."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, ManiptWarning):
            show_other(message, category, *args, **kwargs)
        elif _is_first_process():
            tqdm.write(f"warning: {escape_control_characters(message)}", sys.stderr)

    with warnings.catch_warnings(action="always", category=ManiptWarning):
        warnings.showwarning = show
        yield


@contextmanager
def command_context() -> Iterator[None]:
    """Run the block as a command: print the log and warnings, and turn errors into exit codes.

    A nested block, or one outside the main thread, has no effect.

    Raises:
        SystemExit: With a one-line message, on a `ManiptError`, an `OSError`, exhausted GPU memory,
            Ctrl-C or SIGTERM.
    """
    if _is_command_running.is_set() or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
    try:
        _is_command_running.set()
        with _print_warnings():
            yield
    except ManiptError as error:
        sys.exit(f"error: {escape_control_characters(error)}")
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = "; free disk space, and repeat the command" if is_disk_full else ""
        sys.exit(f"error: {format_one_line(error)}{hint}")
    except RuntimeError as error:
        if "is killed by signal: Terminated" in str(error):  # SIGTERM reached a worker first
            _exit_interrupted()
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here
            raise
        sys.exit(
            "error: the GPU is out of memory; train with DATALOADER.MICRO_BATCH 8 or less, or "
            "choose another with CUDA_VISIBLE_DEVICES (empty for the CPU)"
        )
    except KeyboardInterrupt:
        _exit_interrupted()
    finally:
        _is_command_running.clear()
        signal.signal(signal.SIGTERM, previous_handler)


def create_progress_bar(total: int, unit: str, initial: int = 0) -> tqdm[NoReturn]:
    """Return a progress bar, which is displayed only if a command is running in a terminal.

    Args:
        total: The number of iterations.
        unit: The name of one iteration.
        initial: The number of iterations that are already complete.
    """
    disable = None if _is_command_running.is_set() and _is_first_process() else True
    return tqdm(
        total=total, initial=initial, unit=unit, leave=False, smoothing=0.05, disable=disable
    )
