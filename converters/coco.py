"""COCO: each picture with its boxes, and the class of each box.

python converters/coco.py coco.shards --split val annotations/instances_val2017.json val2017
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

import shardloader

ROLES = {"boxes": "xyxy", "labels": "other", "iscrowd": "other"}


class Coco:
    """`labels` are places in `classes`, since COCO's own ids have gaps."""

    def __init__(self, split: str, annotations: Path, folder: Path) -> None:
        self.split, self.folder = split, folder
        try:
            document = json.loads(annotations.read_bytes())
            categories = sorted(document["categories"], key=lambda category: category["id"])
            self.classes = [category["name"] for category in categories]
            numbers = {category["id"]: number for number, category in enumerate(categories)}
            self.images = document["images"]
            self.objects = {image["id"]: [] for image in self.images}
            if len(self.objects) < len(self.images) or len(numbers) < len(categories):
                raise ValueError("two images or two categories share an id")
            for one in document.get("annotations", []):
                left, top, width, height = map(float, one["bbox"])
                box = (left, top, left + width, top + height)
                if not (np.isfinite(box).all() and width >= 0 and height >= 0):
                    raise ValueError(f"image {one['image_id']} has the box {one['bbox']}")
                is_crowd = int(one.get("iscrowd", 0))
                self.objects[one["image_id"]].append((*box, numbers[one["category_id"]], is_crowd))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks the entry or id {error}" if isinstance(error, KeyError) else error
            raise shardloader.SourceError(f"{annotations} is not COCO: {cause}.") from error

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, object]:
        image = self.images[index]
        path = self.folder / image["file_name"].replace("\\", "/")
        if (found := upright_size(path)) != (stated := (int(image["width"]), int(image["height"]))):
            raise ValueError(f"{path} is {found} when upright, but its boxes are for {stated}")
        objects = np.array(self.objects[image["id"]]).reshape(-1, 6)
        return {
            "key": f"{self.split}/{image['file_name']}",
            "image_id": image["id"],
            "image": path,
            "boxes": objects[:, :4].astype(np.float32),
            "labels": objects[:, 4].astype(np.int64),
            "iscrowd": objects[:, 5].astype(bool),
        }


def upright_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as picture:
        is_on_its_side = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return picture.size[::-1] if is_on_its_side else picture.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parts = ("NAME", "JSON", "FOLDER")
    parser.add_argument("--split", nargs=3, action="append", required=True, metavar=parts)
    parser.add_argument("--to", choices=["arrow", "hdf5"], default="arrow")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion")
    parser.add_argument("--size", type=int, help="resize pictures to this many pixels a side")
    parser.add_argument("--compress", action="store_true", help="keep JPEGs and PNGs as they are")
    parser.add_argument("--on-error", choices=["fail", "skip"], default="fail")
    parser.add_argument("--jobs", type=int, default=1)
    options = vars(parser.parse_args())
    given = options.pop("split")
    splits = {name: Coco(name, Path(file), Path(folder)) for name, file, folder in given}
    if len(splits) < len(given):
        parser.error("two splits have the same name")
    summary = shardloader.convert(splits, roles=ROLES, **options)
    print(f"Wrote {summary.samples} pictures to {options['output']}")


if __name__ == "__main__":
    try:
        main()
    except shardloader.ShardLoaderError as error:
        sys.exit(str(error))
