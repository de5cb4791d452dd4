"""nnU-Net's preprocessed cases as a source for `convert`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.errors import SourceError

# The stored fields. SEG has a second channel in a cascade: the previous stage's prediction.
DATA, SEG = "image", "seg"
# nnU-Net's class_locations, as sorted rows of (number of the class or region, flat index).
LOCATIONS = "locations"
ANNOTATED = -1  # In place of that number, for voxels that do not hold the ignore label.
LAYOUT = 1  # Raise it when those fields change, so that older shards are made again.
ROLES: Any = {DATA: "image", SEG: "mask", LOCATIONS: "other"}
_ROW_BYTES, _MOST_INDEX_ROWS = 16, 4096  # Conversion adds a list of labelled voxels of its own.


class Cases:
    """A map-style dataset of all cases in the folder of one of nnU-Net's, whichever its fold."""

    def __init__(self, dataset: Any, labels: Any) -> None:
        self._dataset = dataset
        self._annotated_key = (-1, *labels.all_labels) if labels.has_ignore_label else None
        self.folder = Path(dataset.source_folder).absolute()
        previous = dataset.folder_with_segs_from_previous_stage
        self.previous = Path(previous).absolute() if previous else None
        self._keys = sorted(dataset.get_identifiers(str(self.folder)))
        if self.previous:
            predicted = {file.stem for file in self.previous.glob("*")}
            if missing := sorted(set(dataset.identifiers) - predicted):
                raise SourceError(
                    f"{previous} lacks the previous stage's prediction for {len(missing)} cases, "
                    f"such as {missing[0]}. Train all folds of that stage first, with this trainer."
                )
            self._keys = [key for key in self._keys if key in predicted]

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> dict[str, Any]:
        data, seg, previous, properties = self._load(self._keys[index])
        data, seg = np.asarray(data[:], np.float32), np.asarray(seg[:])
        if previous is not None:
            seg = np.concatenate([seg, np.asarray(previous[:], np.int16)[np.newaxis]])
        locations = self._locations(properties["class_locations"], data.shape[1:])
        return {"key": self._keys[index], DATA: data, SEG: seg, LOCATIONS: locations}

    def plain_bytes(self) -> int:
        """About what they take in uncompressed shards."""
        total = 0
        for key in self._keys:
            *arrays, properties = self._load(key)
            rows = sum(map(len, properties["class_locations"].values()))
            total += _ROW_BYTES * (rows + min(rows, _MOST_INDEX_ROWS))
            total += sum(int(np.prod(a.shape)) * a.dtype.itemsize for a in arrays if a is not None)
        return total

    def stamps(self) -> Iterator[tuple[str, int, int]]:
        """Of each file but .npy ones, which nnU-Net unpacks from the others as training starts."""
        for folder in filter(None, (self.folder, self.previous)):
            for file in sorted(folder.iterdir()):
                if file.suffix != ".npy":
                    stat = file.stat()
                    yield file.name, stat.st_size, stat.st_mtime_ns

    def _load(self, key: str) -> Any:
        try:
            return self._dataset.load_case(key)
        except OSError as error:
            raise SourceError(
                f"nnU-Net cannot read its case {key}: {error}. The shards hold every case of "
                f"{self.folder}, so preprocess it again, or move its files away."
            ) from None

    def _locations(self, by_class: dict[Any, Any], extent: tuple[int, ...]) -> Any:
        rows = np.empty((0, 2), np.int64)
        for number, (key, voxels) in enumerate(by_class.items()):
            if len(voxels):
                flat = np.ravel_multi_index(tuple(np.asarray(voxels)[:, 1:].T), extent)
                is_annotated = isinstance(key, tuple) and key == self._annotated_key
                numbers = np.full_like(flat, ANNOTATED if is_annotated else number)
                rows = np.concatenate([rows, np.stack([numbers, flat], axis=1)])
        return rows[np.argsort(rows[:, 0], kind="stable")]
