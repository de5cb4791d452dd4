"""ShardDataset: a shard folder as an ordinary map-style dataset."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa
import torch

from shardloader.augmentation.augment import Augment
from shardloader.datasets import filters, grids
from shardloader.datasets.augmented import AugmentedSamples, augment_of, require_augment
from shardloader.datasets.fields import delivered_type
from shardloader.datasets.meta_tensors import MetaTensors
from shardloader.datasets.opening import Split, open_shards
from shardloader.datasets.padding import Padding
from shardloader.datasets.snapshot import Presentation, Snapshot, Transform, WholeSamples
from shardloader.datasets.view import ShardView
from shardloader.roles.guess import checked_roles
from shardloader.schema import MODALITY_PRESENT, Array, Role, is_internal, public
from shardloader.storage.locations import Location


class ShardDataset(ShardView):
    """The samples in a shard folder, as dicts of tensors and strings.

    Args:
        path: The folder that `convert-dataset` wrote, its URL (such as "s3://bucket/mri.shards"),
            or a list of these. Several folders follow one another, with their classes matched by
            name.
        fields: The keys to read, in order. Default: all.
        transform: Takes a sample and returns one. It may work in place.
        dtype: Casts by field, such as `{"image": torch.float32}`, applied after `transform`.
        split: Which split to read, a list of splits, or "all". Needed if there are several. The
            samples have the fields that the splits share.
        pad: Padding values by field, or False to make differing shapes an error. The default is 0,
            and NaN for points and boxes.
        roles: What some fields are, such as `{"dose": "target"}`, in place of what is stored.
        as_tuple: Give the values of `fields` as a tuple.
        as_monai: Give images and masks as MONAI's MetaTensors, which carry the affine.
        augment: Random changes to each sample, made while it is read and before `transform`.
        cache: A folder on a fast local disk, through which the shards are read. All of your
            processes on a node share it. Default: the temporary folder for a URL, and no cache
            for a path.
        cache_size: The most that the cache may hold, in bytes or as text such as "200GB". Default:
            half of the free space on its disk.
        storage_options: For a URL, what its fsspec file system takes, such as `endpoint_url`.

    Attributes:
        classes: The class names that `label` counts through, from 0.
        fields: The keys of a sample, in order.
    """

    augment: Augment | None = None

    def __init__(
        self,
        path: Location | Sequence[Location],
        *,
        fields: Sequence[str] | None = None,
        transform: Transform | None = None,
        dtype: Mapping[str, torch.dtype] | None = None,
        split: Split = None,
        pad: Mapping[str, float] | Literal[False] | None = None,
        roles: Mapping[str, Role] | None = None,
        as_tuple: bool = False,
        as_monai: bool = False,
        augment: Augment | None = None,
        cache: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        storage = {"cache": cache, "cache_size": cache_size, "storage_options": storage_options}
        self._shards = open_shards(path, split, checked_roles(roles), **storage)
        paths = self._shards.paths
        self.path = paths[0] if len(paths) == 1 else list(paths)
        self.classes = list(self._shards.reader.classes)
        asked = [fields] if isinstance(fields, str) else fields
        self._explain_differences(asked)
        self.fields = tuple(asked or public(self._shards.reader.fields))
        self.transform, self.split, self.as_tuple = transform, split, as_tuple
        self.as_monai = as_monai
        if augment is not None:
            self.augment = require_augment(augment)
        self._casts = dict(_by_field("dtype", dtype))
        self._pad_values = None if pad is False else dict(_by_field("pad", pad))
        self.snapshot()  # Refuses wrong options now.

    def __repr__(self) -> str:
        return f"ShardDataset({self._shards.path!r}, {len(self)} samples, fields={self.fields})"

    @property
    def table(self) -> pa.Table:
        """A `pyarrow.Table` whose row i describes sample i.

        It has `key`, `subject`, `split`, `fold`, `label` (the class's name, or the number) and the
        kept columns, where they exist. With a list of folders it has `dataset` too.
        """
        return vars(self).get("table", self._shards.table)

    @table.setter
    def table(self, own: Any) -> None:
        """A subclass may keep a table of its own under this name. Filters do not use it."""
        vars(self)["table"] = own

    def where(self, condition: Any = None, /, **values: Any) -> ShardDataset:
        """The samples that meet all that is asked, in the same order and with the same options.

        Args:
            condition: A boolean array with an entry for each sample, or a pyarrow expression over
                `table`, such as `pyarrow.compute.field("age") > 70`.
            **values: For a column of `table`, a value or a list of values. None finds empty cells.
        """
        return self._subset(filters.matching(self._shards.table, condition, values))

    def fold(self, number: int) -> tuple[ShardDataset, ShardDataset]:
        """For cross-validation: the samples of the other folds, and then those of this fold.

        Args:
            number: The fold to validate on, counted from 0. Conversion's `--folds` makes them.
        """
        training, validation = filters.fold_parts(self._shards.table, operator.index(number))
        return self._subset(training), self._subset(validation)

    def _subset(self, chosen: Array) -> ShardDataset:
        subset = copy.copy(self)
        subset._shards = replace(self._shards, reader=self._shards.reader.subset(chosen))
        subset.snapshot()  # Lets go of this dataset's.
        return subset

    def _explain_differences(self, asked: Sequence[str] | None) -> None:
        reader = self._shards.reader
        for name, reason in reader.conflicts.items():
            if not is_internal(name) and (not asked or name in asked):
                raise ValueError(
                    f"The folders {self._shards.path} disagree about the field {name!r}: {reason}. "
                    "Convert them alike, or leave it out with fields=."
                )
        for name, doubts in reader.doubts.items():
            if (not asked or name in asked) and name != MODALITY_PRESENT:
                for doubt in dict.fromkeys(doubts):
                    warnings.warn(f"{self._shards.path}: {doubt}", stacklevel=3)
        lost = sorted(name for name in reader.partial_fields if not is_internal(name))
        if lost and not asked:
            warnings.warn(
                f"Only some of these samples of {self._shards.path} have {lost}, so all are loaded "
                "without. Choose splits that have them, or name the fields you want with fields=.",
                stacklevel=3,
            )

    def _settings(self) -> tuple[Any, ...]:
        augment = augment_of(self, ShardDataset)
        return self._shards, self.fields, self.transform, self.as_tuple, self.as_monai, augment

    def _freeze(self) -> Snapshot:
        stored = public(self._shards.reader.fields)
        self._require("fields", self.fields, stored)
        fields = {name: stored[name] for name in self.fields}
        padding = Padding(
            self._pad_values,
            frozenset(name for name, field in stored.items() if field.channel_axis == "first"),
            frozenset(name for name, field in fields.items() if field.varies),
            frozenset(name for name, field in fields.items() if field.has_coordinates),
        )
        for name, cast in self._casts.items():
            if not isinstance(cast, torch.dtype):
                raise TypeError(f"dtype[{name!r}] is {cast!r}. Give one such as torch.float32.")
        if self.transform is None:  # A transform may add fields of its own, or change their types.
            arrays = [name for name, field in fields.items() if not field.is_text]
            self._require("dtype", self._casts, arrays)
            self._require("pad", self._pad_values or {}, arrays)
            for name in self._pad_values or {}:
                padding.value(name, self._casts.get(name, delivered_type(fields[name])))
        monai = self._meta_tensors() if self.as_monai else None
        if monai and "affine" in stored:
            fields.setdefault("affine", stored["affine"])
        presentation = Presentation(tuple(self.fields), self._casts, padding, self.as_tuple, monai)
        if (augment := augment_of(self, ShardDataset)) is not None:
            return AugmentedSamples(self._shards, presentation, fields, self.transform, augment)
        return WholeSamples(self._shards, presentation, fields, self.transform)

    def _meta_tensors(self) -> MetaTensors:
        stored, grid = self._shards.reader.fields, grids.grid_of(self._shards, self.fields)
        shows_affine = "affine" in self.fields or "affine" not in stored
        return MetaTensors(grid.voxels, stored[grid.main].channel_axis == "first", shows_affine)

    def _require(self, option: str, names: Iterable[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                where = self._shards.path
                if self.split:
                    where = f"split {self.split!r} of {where}"
                raise ValueError(f"{option} names {name!r}, but {where} offers only {list(known)}.")


def _by_field(option: str, values: object) -> Mapping[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"{option} is {values!r}. Give it by field, as in {{'image': {values!r}}}.")
    return values or {}
