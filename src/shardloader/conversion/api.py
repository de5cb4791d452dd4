"""`convert`: check the arguments, choose who does the work, and run the job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from numpy.typing import DTypeLike

from shardloader.cohort.cells import as_text
from shardloader.conversion import keywords
from shardloader.conversion.messages import warn
from shardloader.conversion.plan import datasets
from shardloader.conversion.plan.datasets import PythonSource
from shardloader.conversion.plan.plan import Source
from shardloader.conversion.plan.tree import TreeSource
from shardloader.conversion.run.executors import OnExecutor, dask_executor
from shardloader.conversion.run.pool import InProcess, TaskPool
from shardloader.conversion.run.task import TaskRunner, Transform, UserCode
from shardloader.conversion.settings import local_path, require_choice
from shardloader.conversion.summary import Summary
from shardloader.conversion.write.folder import check_usable, is_output, manifest_bytes
from shardloader.conversion.write.job import Conversion
from shardloader.conversion.write.repack import repack
from shardloader.conversion.write.upload import Upload, destination
from shardloader.errors import SourceError
from shardloader.machine import usable_cores
from shardloader.schema import Role
from shardloader.sizes import parse_size
from shardloader.sources.rows import rows_in
from shardloader.sources.walk import why_not_a_folder
from shardloader.storage.locations import url_of


def convert(
    source: Any,
    output: str | os.PathLike[str] | None = None,
    to: Literal["arrow", "hdf5"] | None = None,
    *,
    layout: str = "auto",
    fields: Mapping[str, str | Sequence[str]] | None = None,
    rows: bool = False,
    roles: Mapping[str, Role] | None = None,
    ignore_label: int | None = None,
    segments: str | Mapping[str, int] | None = None,
    resample_to: str | None = None,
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
    split_column: str | None = None,
    folds: int | None = None,
    stratify: str | Sequence[str] = (),
    seed: int = 0,
    orient: str | None = None,
    spacing: float | Sequence[float] | str | None = None,
    interpolation: Literal["linear", "cubic"] = "linear",
    crop_foreground: bool = False,
    size: int | Sequence[int] | str | None = None,
    pad_value: float | Sequence[float] | None = None,
    clip: str | Sequence[float] | None = None,
    normalize: str | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
    preprocess_like: str | os.PathLike[str] | None = None,
    transform: Transform | None = None,
    compress: bool = False,
    codec: Literal["deflate", "zstd", "lz4"] | None = None,
    shard_size: int | str | None = None,
    max_sample_size: int | str = "16GiB",
    on_error: Literal["fail", "skip"] = "fail",
    overwrite: bool = False,
    update: bool = False,
    prune: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    staging: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Convert `source` into a folder of shards, and say what it holds.

    Calling it again resumes an unfinished conversion, and does nothing if the folder is up to
    date. `layout`, `fields`, the keywords from `segments` to `dicom_tags`, and `dry_run` need a
    folder as the source.

    Args:
        source: A folder of files, a map-style dataset, an iterable of dicts, or a dict of datasets
            or iterables by split. A shard folder is copied, in another container, compression or
            shard size.
        output: The folder to write, or a URL such as "s3://bucket/mri.shards". For a folder of
            files, the default is NAME.shards in the current folder.
        to: The container of the shards. The default is "arrow".
        layout: How files form samples: "files", "classes", "pairs", "subjects", "decathlon" or
            "bids". By default it is guessed.
        fields: The layout spelled out, as in `{"mask": "{id}/seg.nii.gz"}`. Several patterns for
            one name are stacked as channels. A pattern for .txt files gives a field of text.
        rows: The source is an HDF5, npz or npy file, or a folder of them, whose arrays hold one
            sample for each index of their first axis.
        roles: What some fields are, as in `{"gtv": "mask"}`: "image", "mask", "target", "points",
            "boxes", "xyxy" or "other". The rest are guessed, and the summary shows all.
        ignore_label: The value in masks that means "not labelled". It is no class.
        segments: Build `mask` from named structures, as in `{"liver": 1, "GTV*": 2}`: those of
            DICOM SEG, RTSTRUCT or .seg.nrrd files, or a file for each organ. Names ignore case and
            may have `*`. Where structures overlap, the later one wins.
        resample_to: Put each case's other fields and channels on the grid of this field or
            channel, through their affines. A field of several channels stands for its first.
        labels: A CSV, TSV or xlsx table with a row for each sample or subject.
        id_column: The table's column of ids. Guessed if only one fits.
        label_column: Its column of labels, or several columns for a vector. Guessed likewise.
        na_values: Cells that mean "missing", besides empty ones.
        missing_label: Whether a missing numeric label refuses the sample or is stored as NaN. The
            default is "fail", or "nan" if `na_values` is given.
        subject_column: The table's column of subjects. A subject's samples stay in one split.
        columns: More columns of the table to keep as fields.
        missing_modality: Whether a case that lacks a modality is refused, or gets zeros in that
            channel and a field `modality_present`.
        dicom_tags: DICOM tags to keep as text fields.
        split: Shares by name, as a dict or as "train=0.8,val=0.2". If the source has splits of
            its own, only its training samples are divided.
        split_column: The table's column, or the samples' field, that names each sample's split.
        folds: Divide the training subjects into this many folds, for `ShardDataset.fold`.
        stratify: Columns or fields to keep in proportion in `split` and `folds`, besides the label.
        seed: The seed of `split` and `folds`.
        orient: Turn volumes to an orientation such as "RAS".
        spacing: Resample volumes to this voxel size in millimetres: one number, three, or
            "median" for that of the training split.
        interpolation: How `spacing` and `size` resample images. "cubic" is anti-aliased.
        crop_foreground: Crop away the image's empty margins.
        size: Crop or pad volumes, and resize pictures: one number, one for each axis, or
            "short:256" for a picture's shorter side.
        pad_value: What `size` pads images with, in the source's units: one number, or one for
            each channel. By default the stored values are padded with 0.
        clip: Clip each image to two of its percentiles.
        normalize: "zscore", "zscore:nonzero", "minmax", "window:LO,HI", "ct" or "none". Or a list
            with one of them for each channel.
        dtype: Store images as this type.
        preprocess_like: A shard folder or its URL, whose preprocessing to repeat, with its figures.
            The credentials for a URL come from the environment.
        transform: A function from sample to sample, run once after preprocessing. It should be
            deterministic.
        compress: Store about as few bytes as the source files, without changing any value.
        codec: Compress with this codec. `compress` picks zstd for Arrow and deflate for HDF5.
        shard_size: In bytes, or as text such as "256MB". The default is 1/128 of the dataset,
            from 16 MB to 512 MB.
        max_sample_size: A header that claims a larger sample is refused.
        on_error: Whether bad samples fail the conversion, or are left out and listed.
        overwrite: Replace a shard folder, once the new one is complete. Samples whose source is
            gone are erased. With the same `split` and `seed`, subjects keep their splits and folds.
        update: Take the source's changes into a shard folder: add new samples, redo changed ones,
            and correct labels, columns and folds without touching voxels. Settings that you leave
            out are the stored ones.
        prune: In an update, erase the samples whose source is gone. By default they are kept.
        dry_run: Read only headers, write nothing, and say what would be done.
        jobs: The number of processes. For a folder the default is the usable cores. A Python
            source is read in this process unless `jobs` is above 1.
        scheduler: The address of a Dask scheduler, whose workers write the shards.
        executor: Any `concurrent.futures.Executor` to write the shards on. It is left open.
        staging: If `output` is a URL, the folder where the shards wait for their upload. The
            default is the temporary folder.
        storage_options: If `output` is a URL, what its fsspec file system takes.

    Returns:
        A Summary of the folder, which also works as its path.

    Raises:
        SourceError: The data is bad. The message lists every bad file.
        ShardLoaderError: The output cannot be written, or holds something else.
        ValueError: An argument is wrong. One of the wrong type may raise TypeError.
    """
    given = keywords.given_in(locals(), convert.__kwdefaults__ or {})
    require_choice("on_error", on_error, ("fail", "skip"))
    max_bytes = parse_size(max_sample_size)
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs}.")
    if scheduler and executor:
        raise ValueError("Give either scheduler or executor, not both.")
    if update and overwrite:
        raise ValueError("--update keeps the stored samples and --overwrite does not. Give one.")
    if prune and not update:
        raise ValueError("--prune works only in an update. Pass --update too.")
    root = _root(source, rows, update, prune) if isinstance(source, str | os.PathLike) else None
    python_parts = {} if root else _parts(source, given, dry_run)
    if (scheduler or executor) and not all(map(datasets.is_map_style, python_parts.values())):
        raise ValueError("An iterable is read in this process, so it cannot use an executor.")
    is_shards = root is not None and is_output(root)
    if is_shards and update:  # Only the table of labels has anything new.
        output = _same_folder(root, output)
    elif is_shards and output is None:
        raise ValueError(
            f"{root} is a shard folder already. To change its container or compression, name the "
            "copy with -o. To update it, give the original files as the source."
        )
    # Wrong arguments are refused before any work, unless the stored settings may complete them.
    as_given = None if update else keywords.settings_from(given)

    def write(folder: Path) -> Summary:
        check_usable(folder)
        settings = as_given or keywords.settings_from(keywords.completed(given, folder, root))
        parts = python_parts
        if root and settings.rows:
            parts = _rows(root, given, dry_run, max_bytes)
        elif root and not root.is_dir():
            # With nothing else to do, a missing source is more likely a typing error.
            has_work = settings.labels or given.keys() - {"to"}
            if root.exists() or not (has_work and manifest_bytes(folder)):
                raise SourceError(why_not_a_folder(root))
        user = UserCode(transform, parts)
        with ExitStack() as stack:
            pool = stack.enter_context(TaskPool(jobs or usable_cores(), user))
            # As under a DataLoader, a dataset stays in this process unless workers are asked for.
            local: TaskRunner = pool if root or (jobs or 1) > 1 else InProcess(user)
            remote = executor
            if scheduler and not dry_run:
                remote = stack.enter_context(dask_executor(scheduler))
            runner = OnExecutor(remote, user, pool) if remote else local
            if root and is_shards and not update:
                return repack(root, folder, settings, runner, overwrite=overwrite, dry_run=dry_run)
            samples: Source
            if root and not settings.rows:
                samples = TreeSource(
                    root,
                    settings,
                    pool,
                    max_bytes,
                    reads_voxels=not dry_run,
                    may_shrink_pool=jobs is None,
                )
            else:
                samples = PythonSource(
                    parts, settings, local, max_bytes, _origin(root) if root else None
                )
            job = Conversion(
                samples, folder, settings, overwrite, update, prune, skip=on_error == "skip"
            )
            return job.dry_run() if dry_run else job.run(runner)

    if (store := destination(output, staging, storage_options)) is None:
        return write(_folder(root, output, may_be_root=is_shards and (overwrite or update)))
    is_repeatable = root is not None and not (is_shards or rows) and transform is None
    command = repr((root, given, overwrite, update, prune)) if is_repeatable else None
    upload = Upload(
        store, staging, command, reads_shards=update and not dry_run, overwrite=overwrite
    )
    return upload.dry_run(write) if dry_run else upload.run(write)


def _same_folder(root: Path | None, output: str | os.PathLike[str] | None) -> Path | None:
    if output is not None and (url_of(output) or local_path(output) != root):
        raise ValueError(
            f"{root} is a shard folder. To add its samples to {output}, give convert() its "
            "ShardDataset. To correct its own labels, leave out -o."
        )
    return root


def _root(source: str | os.PathLike[str], rows: bool, update: bool, prune: bool) -> Path:
    """An update may do without its source, and its stored settings may say that it has rows."""
    if url_of(source) is not None:
        raise SourceError("The source is a URL, but must be on a mounted disk. Download it first.")
    root = local_path(source)
    is_fine = (rows or update) if root.exists() else (update and not prune)
    if not is_fine and (problem := why_not_a_folder(root)):
        raise SourceError(problem)
    if rows and is_output(root):
        raise ValueError(f"{root} is a shard folder, which needs no --rows.")
    return root


def _rows(
    root: Path, given: Mapping[str, Any], dry_run: bool, max_bytes: int
) -> dict[str | None, Any]:
    if unusable := _names_among(keywords.FOR_FOLDERS, given, dry_run):
        raise ValueError(f"{unusable} cannot be used with --rows.")
    warnings: list[str] = []
    found = rows_in(root, max_bytes, is_output, warnings)
    warn(warnings)
    return datasets.by_split(found)


def _origin(root: Path) -> str:
    """Enough of its path to tell it from another site's, and to let it be moved."""
    return as_text("/".join(root.resolve().parts[-2 if root.is_file() else -1 :]))


def _parts(source: object, given: Mapping[str, Any], dry_run: bool) -> dict[str | None, Any]:
    parts = datasets.by_split(source)
    if unusable := _names_among((*keywords.FOR_FOLDERS, "rows"), given, dry_run):
        raise ValueError(f"{unusable} can be used only when the source is a folder.")
    return parts


def _names_among(names: Sequence[str], given: Mapping[str, Any], dry_run: bool) -> str:
    found = [name for name in names if name in given]
    return ", ".join([*found, "dry_run"] if dry_run else found)


def _folder(root: Path | None, output: str | os.PathLike[str] | None, may_be_root: bool) -> Path:
    if output is None:
        if root is None:
            raise ValueError("Give the output folder: only a folder's has a default.")
        output = f"{root.stem if root.is_file() else root.name}.shards"
    folder = local_path(output)
    if root and may_be_root and root.resolve() == folder.resolve():
        return root
    if root and root.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"The output {folder} is or holds the source. Choose another with -o.")
    return folder
