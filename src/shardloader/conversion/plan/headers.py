"""Find a tree's items and read their headers, in worker processes."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import xxhash

from shardloader.conversion.messages import progress_bar, warn
from shardloader.conversion.run.pool import TaskPool
from shardloader.conversion.run.task import Attempt, Crash
from shardloader.errors import SourceError
from shardloader.sources.formats import (
    STRUCTURE_SETS,
    Found,
    Header,
    Item,
    find_items,
    read_header,
    read_tags,
)
from shardloader.sources.formats.claims import unbacked_claims
from shardloader.sources.formats.item import name_under
from shardloader.sources.formats.signatures import extension_of
from shardloader.sources.formats.unread import about_unread_images
from shardloader.sources.layouts.cases import Problem
from shardloader.sources.listing import some
from shardloader.sources.walk import walk

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_MOST_STEPS_A_TASK = 500
_GLIMPSE_BYTES = 16 << 10
_TELLING_BYTE_VALUES = 64


class FileState(NamedTuple):
    """`changed` moves even when a file is replaced by one of the same size and date."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> FileState:
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(frozen=True)
class Probe:
    """An item's header, the DICOM tags asked for, and the state of each of its files.

    `glimpse` is a hash of a few of its bytes. `is_mounted` says that it lies on another disk than
    the tree's root.
    """

    header: Header
    tags: dict[str, str]
    states: tuple[FileState, ...]
    glimpse: str
    first_file: str
    is_mounted: bool

    @property
    def likeness(self) -> tuple[object, ...]:
        """By which it is known again after it was moved or renamed."""
        return self.glimpse, *self.stamps

    @property
    def stamps(self) -> list[tuple[int, int]]:
        """What stays the same between runs, even if the tree is copied with its dates."""
        return [(state.size, state.modified) for state in self.states]


@dataclass
class Survey:
    """Unreadable files are items too, with a problem for a probe.

    The layout thus sees the tree as it was meant, and a broken mask fails its whole case.
    """

    items: list[Item] = field(default_factory=list)
    probes: dict[Item, Probe | Problem] = field(default_factory=dict)
    ignored: list[tuple[Path, str]] = field(default_factory=list)
    unlistable: list[tuple[Path, str]] = field(default_factory=list)

    def nothing_found(self, root: Path) -> SourceError:
        seen = [f"{path.name} ({reason})" for path, reason in self.ignored + self.unlistable]
        passed = f" Passed over: {some(seen, 10)}." if seen else ""
        return SourceError(f"{root} holds no image or array files.{passed}")


def survey(
    root: Path,
    pool: TaskPool,
    is_output: Callable[[Path], bool],
    max_bytes: int,
    tags: Sequence[str],
    known: Mapping[Item, Probe],
) -> Survey:
    """The header of a file that is `known` and unchanged is not read again."""
    if is_output(root) or not root.exists():  # An update that brings no files.
        return Survey()
    tree = walk(root, is_output)
    result = Survey(ignored=tree.ignored, unlistable=tree.unreadable)
    known = {item: probe for item, probe in known.items() if list(probe.tags) == list(tags)}
    result.probes |= _unchanged(_lone_files(tree.folders, known), known)
    result.items, settled = list(result.probes), {item.path for item in result.probes}
    folders = [rest for files in tree.folders if (rest := [p for p in files if p not in settled])]
    findings = _ask_all(pool, partial(find_items, root), folders, "listing", "folders")
    for files, found in zip(folders, findings, strict=True):
        if isinstance(found, Crash):
            result.unlistable.append((files[0].parent, found.blaming(files[0].parent)))
            continue
        result.items += found.items + found.structure_sets
        result.ignored += found.ignored
        for path, reason in found.problems:
            item = Item("unreadable", name_under(root, path, extension_of(path)), path, (path,))
            extra = found.missing_extras.get(path, "")
            result.probes[item] = Problem(item.name, f"{path} {reason}", extra)
    warn(text for found in findings if isinstance(found, Found) for text in found.warnings)
    _place_localizers(result, [f.localizers for f in findings if isinstance(f, Found)])
    warn(_scattered_series(result.items))
    warn(about_unread_images(path for path, _ in result.ignored))
    result.probes |= _unchanged([item for item in result.items if item.path not in settled], known)
    unknown = [item for item in result.items if item not in result.probes]
    probe_one = partial(_probe, max_bytes, tags, root.stat().st_dev)
    probes = _ask_all(pool, probe_one, unknown, "planning", "files")
    for item, probe in zip(unknown, probes, strict=True):
        if isinstance(probe, Crash):
            probe = Problem(item.name, probe.blaming(item.path))
        result.probes[item] = probe
    _refuse_unbacked_claims(result)
    result.items = sorted(result.probes, key=lambda item: (item.name, item.path.name))
    return result


def _lone_files(folders: Sequence[Sequence[Path]], known: Mapping[Item, Probe]) -> list[Item]:
    """The known items that are one file, and are still there. Those need not even be opened."""
    there = {path for files in folders for path in files} if known else set()
    return [
        Item(item.format, item.name, item.path, (item.path,))
        for item, probe in known.items()
        if len(probe.states) == 1 and item.format != "dicom" and item.path in there
    ]


def _unchanged(items: Sequence[Item], known: Mapping[Item, Probe]) -> Iterator[tuple[Item, Probe]]:
    if not (items and known):
        return
    by_name = {(item.format, item.name): probe for item, probe in known.items()}
    for item in items:
        if probe := by_name.get((item.format, item.name)):
            with suppress(OSError):  # Reading its header will report that.
                now = replace(probe, states=tuple(map(FileState.of, item.files)))
                if now.stamps == probe.stamps:
                    yield item, now


def _refuse_unbacked_claims(result: Survey) -> None:
    readable = {item: probe for item, probe in result.probes.items() if isinstance(probe, Probe)}
    headers = {item: probe.header for item, probe in readable.items()}
    sizes = {item: sum(state.size for state in probe.states) for item, probe in readable.items()}
    for item, message in unbacked_claims(headers, sizes).items():
        result.probes[item] = Problem(item.name, message)


def _place_localizers(result: Survey, by_folder: Sequence[Sequence[Item]]) -> None:
    """They come with every scanner export, and are the data only where there is nothing else."""
    everything = [item for items in by_folder for item in items]
    if all(item.format in STRUCTURE_SETS for item in result.items):
        result.items += everything
        return
    result.ignored += [(item.path, "a DICOM localizer or projection") for item in everything]
    warn(
        f"{items[0].path.parent}: left out {some((item.path.name for item in items), 5)}. "
        "Localizers and projections become samples only in a tree that holds nothing else."
        for items in by_folder
        if items
    )


def _scattered_series(items: Sequence[Item]) -> list[str]:
    """Some exports start a new folder every so many files, in the middle of a series."""
    folders = defaultdict(set)
    for item in items:
        if item.series:
            folders[item.series].add(item.files[0].parent)
    return [
        f"{some(sorted(shared), 3)} hold slices of one DICOM series, and each gives its own "
        "sample. If they are parts of one volume, move them into one folder."
        for shared in folders.values()
        if len(shared) > 1
    ]


def _probe(max_bytes: int, tags: Sequence[str], disk: int, item: Item) -> Probe | Problem:
    try:
        states = tuple(map(FileState.of, item.files))  # First, so that no change goes unseen.
        header, values = read_header(item, max_bytes), read_tags(item, tags)
        with item.files[-1].open("rb", buffering=0) as file:
            is_mounted = os.fstat(file.fileno()).st_dev != disk
            file.seek(max(states[-1].size - _GLIMPSE_BYTES, 0) // 2)
            middle = file.read(_GLIMPSE_BYTES)
        # Other scans may have the same blank middle. Then the name must stay the same too.
        is_telling = (
            len(middle) == states[-1].size or len(set(middle[::17])) >= _TELLING_BYTE_VALUES
        )
        glimpse = xxhash.xxh3_64_hexdigest(
            middle if is_telling else middle + os.fsencode(item.path.name)
        )
        return Probe(header, values, states, glimpse, item.files[0].name, is_mounted)
    except SourceError as error:
        return Problem.of(item.name, error)
    except OSError as error:
        return Problem(item.name, f"{item.path} cannot be opened ({error}).")


@dataclass(frozen=True)
class _Questions(Generic[Question, Answer]):
    ask: Callable[[Question], Answer]
    questions: Sequence[Question]

    @property
    def steps(self) -> int:
        return len(self.questions)

    def __call__(self, attempt: Attempt) -> list[Answer | Crash]:
        answers: list[Answer | Crash] = []
        for step, question in enumerate(self.questions):
            attempt.begin(step)
            answers.append(attempt.crashed.get(step) or self.ask(question))
            attempt.end(step)
        return answers


def _ask_all(
    pool: TaskPool,
    ask: Callable[[Question], Answer],
    questions: Sequence[Question],
    action: str,
    unit: str,
) -> list[Answer | Crash]:
    size = min(math.ceil(len(questions) / (4 * pool.jobs)) or 1, _MOST_STEPS_A_TASK)
    tasks = [_Questions(ask, questions[i : i + size]) for i in range(0, len(questions), size)]
    with progress_bar(action, len(questions), unit) as advance:
        return [answer for answers in pool.run(tasks, advance) for answer in answers]
