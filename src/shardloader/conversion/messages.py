"""What a conversion says while it runs: warnings, progress and the list of what went wrong."""

from __future__ import annotations

import logging
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from shardloader.errors import SourceError
from shardloader.sources.layouts.cases import Problem

log = logging.getLogger("shardloader.conversion")

_PATH_OR_NUMBER = re.compile(r"\S*[/\\\d]\S*")
_WARNINGS_OF_A_KIND = 20
_SECONDS_BETWEEN_LINES = 10


def printable(text: object) -> str:
    """Spell out control characters, so that a file's name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def warn(messages: Iterable[str]) -> None:
    """Log each warning, but only the first few of those that differ just in their subject."""
    counts: Counter[str] = Counter()
    examples = {}
    for message in dict.fromkeys(messages):
        kind = _PATH_OR_NUMBER.sub("", message)[-60:]
        counts[kind] += 1
        if counts[kind] <= _WARNINGS_OF_A_KIND:
            log.warning("%s", printable(message))
        else:
            examples[kind] = message
    for kind, message in examples.items():
        log.warning("%s more like this: %s", counts[kind] - _WARNINGS_OF_A_KIND, printable(message))


def refusal(problems: Sequence[Problem], note: str = "") -> SourceError:
    """Lists every problem, but only the first of those that one missing extra causes."""
    messages = {printable(problem.message): problem.missing_extra for problem in problems}
    lines, lacking = [], Counter[str]()
    for message, extra in messages.items():
        if extra:
            lacking[extra] += 1
        if not extra or lacking[extra] == 1:
            lines.append(f"  {message}")
    lines += [
        f"  {n - 1:,} more for lack of the {name} extra" for name, n in lacking.items() if n > 1
    ]
    count = "1 problem" if len(messages) == 1 else f"{len(messages):,} problems"
    way_out = note or "Fix them, or pass --on-error skip to convert the rest."
    return SourceError("\n".join([f"{count} in the source:", *lines, way_out]))


@contextmanager
def progress_bar(action: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count so far: a bar on a terminal, else log lines."""
    if sys.stderr and sys.stderr.isatty() and log.isEnabledFor(logging.WARNING):
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # No monitor thread: workers are forked while a bar is up.

        with Bar(total=total, desc=action, unit=f" {unit}", leave=False, miniters=0) as bar:

            def advance(done: int) -> None:
                bar.update(done - bar.n)

            yield advance
        return
    last_line = time.monotonic()

    def write_line(done: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s%s %s", action, f"{done:,}", f" of {total:,}" if total else "", unit)

    yield write_line
