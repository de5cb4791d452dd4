"""Keep shards of nnU-Net's preprocessed cases: made once, and again when those change.

A folder is called NAME-SOURCE-STATE.shards. SOURCE stands for where the cases lie and how they are
compressed, and STATE for the sizes and times of their files.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from shardloader.conversion import convert
from shardloader.errors import SourceError
from shardloader.shards.manifest import MANIFEST_NAME
from shardloader.sizes import format_size

# The stored fields. SEG has a second channel in a cascade: the previous stage's prediction.
DATA, SEG = "image", "seg"
# nnU-Net's class_locations, as sorted rows of (number of the class or region, flat index).
LOCATIONS = "locations"
ANNOTATED = -1  # In place of that number, for voxels that do not hold the ignore label.
_LAYOUT = 1  # Raise it when those fields change, so that older shards are made again.


@dataclass(frozen=True)
class Storage:
    """for_nnunet's keywords."""

    folder: str | os.PathLike[str] | None = None
    compress: bool = False
    codec: Literal["zstd", "lz4"] | None = None


class _Cases:
    """A map-style dataset over one of nnU-Net's."""

    def __init__(self, cases: Any, keys: list[str], annotated_key: tuple[int, ...] | None) -> None:
        self._cases, self._keys, self._annotated_key = cases, keys, annotated_key

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> dict[str, Any]:
        data, seg, previous, properties = self._cases.load_case(self._keys[index])
        data, seg = np.asarray(data[:], np.float32), np.asarray(seg[:])
        if previous is not None:
            seg = np.concatenate([seg, np.asarray(previous[:], np.int16)[np.newaxis]])
        locations = self._locations(properties["class_locations"], data.shape[1:])
        return {"key": self._keys[index], DATA: data, SEG: seg, LOCATIONS: locations}

    def _locations(self, by_class: dict[Any, Any], extent: tuple[int, ...]) -> Any:
        rows = np.empty((0, 2), np.int64)
        for number, (key, voxels) in enumerate(by_class.items()):
            if len(voxels):
                flat = np.ravel_multi_index(tuple(np.asarray(voxels)[:, 1:].T), extent)
                numbers = np.full_like(flat, ANNOTATED if key == self._annotated_key else number)
                rows = np.concatenate([rows, np.stack([numbers, flat], axis=1)])
        return rows[np.argsort(rows[:, 0], kind="stable")]


def shards_of(
    cases: Any, labels: Any, storage: Storage, jobs: int, say: Callable[[str], None]
) -> Path:
    """The shards of all cases in the folder of `cases`, whichever fold those are."""
    source = Path(cases.source_folder).resolve()
    previous = cases.folder_with_segs_from_previous_stage
    sources = [source, *([Path(previous).resolve()] if previous else [])]
    keys = _keys(cases, sources)
    home = Path(storage.folder) if storage.folder else source.parent / "shardloader"
    codec: Any = storage.codec or ("zstd" if storage.compress else None)
    name = f"{source.name}-{_digest([_LAYOUT, codec, *map(str, sources)])}"
    folder = home / f"{name}-{_digest([_stamps(one) for one in sources])}.shards"
    if (folder / MANIFEST_NAME).exists():
        return folder
    with _lock(home, name, say):
        if not (folder / MANIFEST_NAME).exists():  # Another fold may have made it meanwhile.
            for outdated in home.iterdir():
                if outdated.name.startswith(f"{name}-") and outdated.suffix == ".shards":
                    shutil.rmtree(outdated)
            size = format_size(_plain_bytes(cases, keys))
            say(
                f"shardloader is converting {len(keys)} cases to {folder}. That takes "
                f"{'less than' if codec else 'about'} {size} of disk, and is done once."
            )
            annotated = (-1, *labels.all_labels) if labels.has_ignore_label else None
            roles: Any = {DATA: "image", SEG: "mask", LOCATIONS: "other"}
            convert(_Cases(cases, keys, annotated), folder, roles=roles, codec=codec, jobs=jobs)
    return folder


def disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.is_file())


def _keys(cases: Any, sources: list[Path]) -> list[str]:
    keys = sorted(cases.get_identifiers(str(sources[0])))
    for previous in sources[1:]:
        predicted = {file.stem for file in previous.glob("*")}
        if missing := sorted(set(cases.identifiers) - predicted):
            raise SourceError(
                f"{previous} lacks the previous stage's prediction for {len(missing)} cases, such "
                f"as {missing[0]}. Train all five folds of that stage first, with this trainer."
            )
        keys = [key for key in keys if key in predicted]
    return keys


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    """Without the .npy files, which nnU-Net unpacks from the others when a training starts."""
    files = {file.name: file.stat() for file in folder.iterdir() if file.suffix != ".npy"}
    return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in files.items())


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())[:10]


def _plain_bytes(cases: Any, keys: list[str]) -> int:
    arrays = (array for key in keys for array in cases.load_case(key)[:3] if array is not None)
    return sum(int(np.prod(array.shape)) * array.dtype.itemsize for array in arrays)


def _lock(home: Path, name: str, say: Callable[[str], None]) -> Any:
    lock = FileLock(home / f"{name}.lock")
    try:
        home.mkdir(parents=True, exist_ok=True)
        return lock.acquire(timeout=0)
    except Timeout:
        say(f"shardloader is waiting for another process, which is converting to {home}.")
        return lock.acquire()
    except OSError as error:
        raise SourceError(
            f"The shards cannot be written to {home}: {error.strerror}. Choose another place "
            "with --shards (in Python, shards=)."
        ) from None
