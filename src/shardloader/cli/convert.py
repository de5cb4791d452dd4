"""convert-dataset."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from shardloader import __version__
from shardloader.cli.console import BAD_DATA, HELP_FLAGS, reporting, say
from shardloader.cli.locations import STAGING
from shardloader.sources.walk import why_not_a_folder


def _numbers(kind: type[float] | type[int], word: str) -> Callable[[Any, Any, str | None], Any]:
    """Text that starts with `word` is left for `convert` to check."""

    def parse(_context: Any, _option: Any, text: str | None) -> Any:
        if text is None or text.startswith(word):
            return text
        try:
            numbers = tuple(kind(part) for part in text.replace("x", ",").split(","))
        except ValueError:
            problem = f"{text!r} is not a number, or one for each axis. See --help."
            raise click.BadParameter(problem) from None
        return numbers[0] if len(numbers) == 1 else numbers

    return parse


def _if_given(_context: Any, _option: Any, values: Sequence[Any]) -> Sequence[Any] | None:
    return values or None


def _patterns(_context: Any, _option: Any, texts: Sequence[str]) -> dict[str, list[str]]:
    fields: dict[str, list[str]] = {}
    for text in texts:
        name, equals, pattern = text.partition("=")
        if not equals:
            raise click.BadParameter(f"{text!r} is not like image='{{id}}/t1.nii.gz'.")
        fields.setdefault(name, []).append(pattern)
    return fields


def _roles(_context: Any, _option: Any, texts: Sequence[str]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for text in texts:
        name, equals, role = (part.strip() for part in text.rpartition("="))
        if not (name and equals):
            raise click.BadParameter(f"{text!r} is not like gtv=mask.")
        if roles.setdefault(name, role) != role:
            raise click.BadParameter(f"{name} is given as {roles[name]} and as {role}. Keep one.")
    return roles


@click.command("convert-dataset", context_settings=HELP_FLAGS)
@click.argument("source", type=click.Path(path_type=Path))
@click.option(
    "--to",
    type=click.Choice(["arrow", "hdf5"]),
    help="The format of the shards: Arrow IPC or HDF5 files. Required, unless --update finds it.",
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    help="Where to write: a folder, or a URL such as s3://bucket/mri.shards.  "
    "[default: ./NAME.shards]",
)
@STAGING
@click.option("--dry-run", is_flag=True, help="Read only headers, and print the plan.")
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace a shard folder once the new one is whole. Erases cases whose source is gone.",
)
@click.option(
    "--update",
    is_flag=True,
    help="Take the source's changes into its shard folder: new and changed cases, labels, columns "
    "and folds. Subjects keep their splits, and options that you leave out are the stored ones.",
)
@click.option("--prune", is_flag=True, help="With --update, erase the cases whose source is gone.")
@click.option(
    "--on-error",
    type=click.Choice(["fail", "skip"]),
    default="fail",
    help="List bad files and fail (the default), or convert the rest.",
)
@click.option(
    "--layout",
    default="auto",
    metavar="NAME",
    help="Override the guess: files, classes, pairs, subjects, decathlon or bids.",
)
@click.option(
    "--rows",
    is_flag=True,
    help="SOURCE is an HDF5, npz or npy file, or a folder of them, with one sample for each index "
    "of the arrays' first axis.",
)
@click.option(
    "--field",
    "fields",
    multiple=True,
    metavar="NAME=PATTERN",
    callback=_patterns,
    help="Spell out the layout, as in mask='{id}/seg.nii.gz'. Repeat a name to stack channels. "
    "caption='{id}.txt' gives a field of text.",
)
@click.option(
    "--role",
    "roles",
    multiple=True,
    metavar="NAME=ROLE",
    callback=_roles,
    help="Say what a field is, as in gtv=mask: image, mask, target, points, boxes, xyxy or other. "
    "Repeatable.",
)
@click.option(
    "--ignore-label",
    type=int,
    metavar="VALUE",
    help="The value in masks that means not labelled. It is no class.",
)
@click.option(
    "--segments",
    multiple=True,
    metavar="NAME=VALUE,...",
    callback=lambda _context, _option, texts: ",".join(texts) if texts else None,
    help="Build the mask from named structures, as in 'liver=1,GTV*=2': those of DICOM SEG, "
    "RTSTRUCT or .seg.nrrd files, or a file for each organ. Where they overlap, the later wins.",
)
@click.option(
    "--resample-to",
    metavar="NAME",
    help="Put each case's other fields and channels on the grid of this field or channel, as in "
    "image or pet.",
)
@click.option(
    "--missing-modality",
    type=click.Choice(["fail", "zeros"]),
    default="fail",
    help="Refuse a case that lacks a modality (the default), or fill that channel with zeros and "
    "add the field modality_present.",
)
@click.option(
    "--labels",
    metavar="TABLE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="CSV, TSV or xlsx with a row for each sample or subject.",
)
@click.option(
    "--id-column", metavar="NAME", help="The table's column of ids. Guessed if only one fits."
)
@click.option(
    "--label-column",
    multiple=True,
    metavar="NAME",
    help="The table's column of labels. Guessed if only one fits. Repeat it to get a vector "
    "of numbers.",
)
@click.option(
    "--na-values",
    multiple=True,
    metavar="TEXT,...",
    callback=lambda _context, _option, texts: [part for text in texts for part in text.split(",")],
    help="Cells that mean missing, besides empty ones, as in NA,-999.",
)
@click.option(
    "--missing-label",
    type=click.Choice(["fail", "nan"]),
    help="Refuse a sample whose numeric label is missing, or store NaN.  "
    "[default: fail, or nan if --na-values is given]",
)
@click.option(
    "--subject-column",
    metavar="NAME",
    help="The table's column of subjects. A subject's samples stay in one split and one fold.",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME",
    help="Keep this column of the table as a field. Repeatable.",
)
@click.option(
    "--dicom-tag",
    "dicom_tags",
    multiple=True,
    metavar="TAG",
    help="Keep this DICOM tag as a text field. Repeatable.",
)
@click.option("--split", metavar="SHARES", help="Split by subject, as in train=0.8,val=0.2.")
@click.option("--split-column", metavar="NAME", help="The table's column that names each split.")
@click.option(
    "--folds",
    metavar="K",
    type=click.IntRange(min=2),
    help="Divide the training subjects into K folds for cross-validation.",
)
@click.option(
    "--stratify",
    multiple=True,
    metavar="NAME",
    help="Keep this column in proportion in --split and --folds, besides the label. Repeatable.",
)
@click.option("--seed", type=int, default=0, help="The seed of --split and --folds.  [default: 0]")
@click.option("--orient", metavar="CODE", help="Turn volumes to an orientation such as RAS.")
@click.option(
    "--spacing",
    metavar="MM",
    callback=_numbers(float, "median"),
    help="Resample volumes to this voxel size: 1, or 1,1,2.5, or median for the training split's.",
)
@click.option(
    "--interpolation",
    type=click.Choice(["linear", "cubic"]),
    default="linear",
    help="How --spacing and --size resample images. cubic is anti-aliased.  [default: linear]",
)
@click.option("--crop-foreground", is_flag=True, help="Crop away the image's empty margins.")
@click.option(
    "--size",
    metavar="N",
    callback=_numbers(int, "short:"),
    help="Crop or pad volumes, resize pictures: 128 or 160,192,128. short:256 resizes a picture's "
    "shorter side, and keeps its aspect ratio.",
)
@click.option(
    "--pad-value",
    type=float,
    multiple=True,
    metavar="VALUE",
    callback=_if_given,
    help="What --size pads images with, in the source's units, as in -1000. Repeat it to give one "
    "for each channel.  [default: 0, after normalising]",
)
@click.option(
    "--clip", metavar="LOW,HIGH", help="Clip each image to two of its percentiles, as in 0.5,99.5."
)
@click.option(
    "--normalize",
    multiple=True,
    metavar="HOW",
    callback=_if_given,
    help="zscore, zscore:nonzero (leaves the background at 0), minmax, window:LO,HI, ct "
    "(nnU-Net's: by the voxels under the training masks), or none. Repeat it to give one for each "
    "channel.",
)
@click.option("--dtype", metavar="TYPE", help="Store images as this type, such as float16.")
@click.option(
    "--preprocess-like",
    metavar="DIR",
    help="Preprocess exactly as this shard folder was, with the figures of its training split. "
    "It may be a URL.",
)
@click.option(
    "--compress",
    is_flag=True,
    help="Store about as few bytes as the source files, without changing any value. Loading then "
    "spends CPU time on decoding.",
)
@click.option(
    "--codec",
    type=click.Choice(["deflate", "zstd", "lz4"]),
    help="Compress with this codec. lz4 loads fastest but is larger.  [default with --compress: "
    "zstd for arrow, deflate for hdf5]",
)
@click.option(
    "--shard-size",
    metavar="SIZE",
    help="How large a shard should be, as in 256MB.  [default: 1/128 of the dataset, from "
    "16MB to 512MB]",
)
@click.option(
    "--max-sample-size",
    metavar="SIZE",
    default="16GiB",
    help="Refuse a file whose header claims a larger sample.  [default: 16GiB]",
)
@click.option(
    "-j",
    "--jobs",
    metavar="N",
    type=click.IntRange(min=1),
    help="How many processes convert at once.  [default: the usable cores]",
)
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Write the shards on this Dask cluster, as in tcp://HOST:8786.",
)
@click.version_option(__version__)
def main(**options: Any) -> None:
    """Convert the images or arrays under SOURCE into shards for ShardLoader.

    If SOURCE is a shard folder, it is copied in another container, compression or shard size.
    Run the same command again to resume. Exits 0 on success, 1 on bad data, 2 on bad usage.
    """
    source, context = options["source"], click.get_current_context()
    if options["to"] is None and not options["update"]:
        raise click.MissingParameter(
            param=next(p for p in context.command.params if p.name == "to")
        )
    may_be_no_folder = options["update"] or (options["rows"] and source.exists())
    if not may_be_no_folder and (problem := why_not_a_folder(source)):
        raise click.BadParameter(problem, param_hint="'SOURCE'")
    with reporting(after_interrupt="Run the same command again to resume."):
        from shardloader.cli.describe import as_text
        from shardloader.conversion import convert
        from shardloader.conversion.messages import printable

        try:
            summary = convert(**options)
        except ValueError as error:
            raise click.UsageError(printable(error)) from None
        say(as_text(summary))
    if summary.status == "planned":
        would_fail = not summary.samples or (summary.skipped and options["on_error"] == "fail")
        sys.exit(BAD_DATA if would_fail else 0)


if __name__ == "__main__":
    main()
