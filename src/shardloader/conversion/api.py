"""`convert`: check the arguments, choose who does the work, and run the job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from numpy.typing import DTypeLike

from shardloader.conversion import summary
from shardloader.conversion.messages import warn
from shardloader.conversion.plan import datasets, fitting
from shardloader.conversion.plan.headers import survey
from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.plan.tree import plan_tree
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.run.executors import OnExecutor, dask_executor
from shardloader.conversion.run.pool import InProcess, TaskPool
from shardloader.conversion.run.task import TaskRunner, Transform, UserCode
from shardloader.conversion.settings import (
    ConversionSettings,
    as_list,
    one_or_several,
    require_choice,
)
from shardloader.conversion.summary import Summary
from shardloader.conversion.write.folder import check_space, check_usable, is_output
from shardloader.conversion.write.job import Conversion
from shardloader.conversion.write.stream import write_iterables
from shardloader.errors import ShardLoaderError, SourceError
from shardloader.machine import available_memory, usable_cores
from shardloader.shards.encodings.choice import DEFAULT_CODECS
from shardloader.sizes import parse_size
from shardloader.sources.splits import parse_shares
from shardloader.sources.walk import why_not_a_folder


def convert(
    source: Any,
    output: str | os.PathLike[str] | None = None,
    to: Literal["arrow", "hdf5"] = "arrow",
    *,
    layout: str = "auto",
    fields: Mapping[str, str | Sequence[str]] | None = None,
    labels: str | os.PathLike[str] | None = None,
    id_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    na_values: str | Sequence[str | float] = (),
    missing_label: Literal["fail", "nan"] | None = None,
    subject_column: str | None = None,
    columns: str | Sequence[str] = (),
    missing_modality: Literal["fail", "zeros"] = "fail",
    dicom_tags: str | Sequence[str] = (),
    split: str | Mapping[str, float] | None = None,
    seed: int = 0,
    orient: str | None = None,
    spacing: float | Sequence[float] | str | None = None,
    interpolation: Literal["linear", "cubic"] = "linear",
    crop_foreground: bool = False,
    size: int | Sequence[int] | str | None = None,
    clip: str | Sequence[float] | None = None,
    normalize: str | None = None,
    dtype: DTypeLike | None = None,
    preprocess_like: str | os.PathLike[str] | None = None,
    transform: Transform | None = None,
    compress: bool = False,
    codec: Literal["deflate", "zstd", "lz4"] | None = None,
    shard_size: int | str | None = None,
    max_sample_size: int | str = "16GiB",
    on_error: Literal["fail", "skip"] = "fail",
    overwrite: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
) -> Summary:
    """Convert `source` into a folder of shards, and say what it holds.

    `source` is a folder, a map-style dataset, an iterable of dicts, or a dict of datasets or
    iterables by split. A folder's `output` defaults to NAME.shards in the current folder. The
    keywords are the flags of convert-dataset; docs/reference/converting.md explains each.

    Raises SourceError for bad data, ShardLoaderError if the output cannot be written, and
    ValueError or TypeError for bad arguments.
    """
    loose: Any = (orient, spacing, crop_foreground, size, normalize, dtype, clip, interpolation)
    steps = Preprocess(*loose)  # Which checks them, and gives each one spelling.
    if preprocess_like is not None:
        steps = fitting.recorded_steps(preprocess_like, steps, transform)
    settings = ConversionSettings(
        to=to,
        codec=codec or (DEFAULT_CODECS.get(to) if compress else None),
        shard_size=None if shard_size is None else parse_size(shard_size),
        layout=layout,
        fields={name: as_list(patterns) for name, patterns in (fields or {}).items()},
        labels=None if labels is None else Path(labels),
        id_column=id_column,
        label_column=one_or_several(label_column),
        na_values=na_values.split(",") if isinstance(na_values, str) else list(map(str, na_values)),
        missing_label=missing_label,
        subject_column=subject_column,
        columns=as_list(columns),
        missing_modality=missing_modality,
        dicom_tags=as_list(dicom_tags),
        split=None if split is None else parse_shares(split),
        seed=seed,
        preprocess=None if steps == Preprocess() else steps,
        transform=transform,
    )
    require_choice("on_error", on_error, ("fail", "skip"))
    max_bytes = parse_size(max_sample_size)
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs}.")
    if scheduler and executor:
        raise ValueError("Give either scheduler or executor, not both.")
    root = _root(source) if isinstance(source, str | os.PathLike) else None
    parts = {} if root else _parts(source, settings, dry_run)
    job = Conversion(root, _folder(root, output), settings, overwrite, on_error == "skip")
    check_usable(job.folder)
    if not root and not all(map(datasets.is_map_style, parts.values())):
        if scheduler or executor:
            raise ValueError("An iterable is read in this process, so it cannot use an executor.")
        stream = partial(write_iterables, parts, settings, skip=job.skip)
        return job.run(
            ConversionPlan(classes=datasets.classes_of(parts)), InProcess(UserCode()), stream
        )

    user = UserCode(transform, parts)
    with ExitStack() as stack:
        pool = stack.enter_context(TaskPool(jobs or usable_cores(), user))
        # As under a DataLoader, a dataset stays in this process unless workers are asked for.
        runner: TaskRunner = pool if root or (jobs or 1) > 1 else InProcess(user)
        if root:
            found = survey(root, pool, is_output, max_bytes, settings.dicom_tags)
            plan = plan_tree(root, found, settings, max_bytes)
            pool.jobs = pool.jobs if jobs else min(pool.jobs, _jobs_that_fit(plan))
        else:
            plan = datasets.plan_datasets(parts, settings, runner)
        if dry_run:
            try:
                check_space(job.folder, plan.likely_bytes(plan.nbytes, settings.codec))
            except ShardLoaderError as error:
                warn([str(error)])
            return summary.of_plan(job.folder, plan, settings)
        if scheduler:
            executor = stack.enter_context(dask_executor(scheduler))
        return job.run(plan, OnExecutor(executor, user, pool) if executor else runner)


def _jobs_that_fit(plan: ConversionPlan) -> int:
    """A worker holds a sample about three times: as stored, decoded, and in C order."""
    return max(available_memory() // (3 * plan.largest_sample + 1), 1)


def _root(source: str | os.PathLike[str]) -> Path:
    root = Path(os.path.abspath(os.path.expanduser(source)))
    if problem := why_not_a_folder(root):
        raise SourceError(problem)
    if is_output(root):
        raise SourceError(
            f"{root} is a shard folder already. To change its format, give convert() a "
            "ShardDataset of it."
        )
    return root


def _parts(source: object, settings: ConversionSettings, dry_run: bool) -> dict[str | None, Any]:
    parts = datasets.by_split(source)
    if unusable := settings.folder_options + ["dry_run"] * dry_run:
        raise ValueError(f"{', '.join(unusable)} can be used only when the source is a folder.")
    if settings.split and not (None in parts and datasets.is_map_style(parts[None])):
        raise ValueError("split needs one map-style dataset. Give a dict of sources by split.")
    return parts


def _folder(root: Path | None, output: str | os.PathLike[str] | None) -> Path:
    if output is None and root is None:
        raise ValueError("Give the output folder: only a folder's has a default.")
    name = output if output is not None else f"{root and root.name}.shards"
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if root and root.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"The output {folder} is or holds the source. Choose another with -o.")
    return folder
