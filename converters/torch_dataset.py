"""Any torch Dataset: run its loading code once, and keep the results.

python converters/torch_dataset.py train.shards my_project.data:make_dataset --fields image label
"""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from functools import partial

import shardloader


def name_fields(names: Sequence[str], sample: object) -> dict[str, object]:
    values = sample if isinstance(sample, tuple | list) else [sample]
    if len(values) != len(names):
        raise ValueError(f"the sample has {len(values)} parts, but --fields names {len(names)}")
    return dict(zip(names, values, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("factory", metavar="MODULE:NAME", help="called with no arguments")
    parser.add_argument("--fields", nargs="+", help="names for the parts of tuple samples")
    parser.add_argument("--to", choices=["arrow", "hdf5"], default="arrow")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    sys.path.insert(0, os.getcwd())
    dataset = pkgutil.resolve_name(args.factory)()
    transform = partial(name_fields, args.fields) if args.fields else None
    summary = shardloader.convert(
        dataset,
        args.output,
        to=args.to,
        transform=transform,
        jobs=args.jobs,
        overwrite=args.overwrite,
    )
    print(f"Wrote {summary.samples} samples to {args.output}")


if __name__ == "__main__":
    try:
        main()
    except shardloader.ShardLoaderError as error:
        sys.exit(str(error))
