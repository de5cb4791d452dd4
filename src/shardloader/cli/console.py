"""What all commands share: warnings on stderr, errors without tracebacks, and exit codes."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from shardloader.errors import ShardLoaderError
from shardloader.extras import NumpyRefused, explaining_numpy_1

HELP_FLAGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
BAD_DATA = 1
INTERRUPTED = 130


def say(text: str, *, err: bool = False) -> None:
    """Print lines as plain text, whatever they hold and whatever the terminal can encode."""
    from shardloader.conversion.messages import printable

    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "ascii"
    safe = "\n".join(map(printable, text.split("\n")))
    click.echo(safe.encode(encoding, "backslashreplace").decode(encoding), err=err)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage(), err=True)


@contextmanager
def reporting_numpy_1() -> Iterator[None]:
    try:
        with explaining_numpy_1():
            yield
    except NumpyRefused as error:
        click.echo(f"error: {error}", err=True)  # `say` would import pyarrow again.
        sys.exit(BAD_DATA)


@contextmanager
def reporting(after_interrupt: str = "") -> Iterator[None]:
    log, handler = logging.getLogger("shardloader"), _Lines()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with reporting_numpy_1():
            yield
    except BrokenPipeError:
        raise  # click ends quietly.
    except (ShardLoaderError, OSError) as error:
        say(f"error: {error}", err=True)
        sys.exit(BAD_DATA)
    except KeyboardInterrupt:
        say(f"interrupted. {after_interrupt}".strip(), err=True)
        sys.exit(INTERRUPTED)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
