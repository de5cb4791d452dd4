"""fastMRI: one sample for each k-space slice.

python converters/fastmri.py knee.shards train=multicoil_train val=multicoil_val
"""

import argparse
import sys
from pathlib import Path

import h5py

import shardloader

TARGETS = ("reconstruction_esc", "reconstruction_rss")  # Single-coil files have both.


class Slices:
    """Opens a file for each slice and holds none, so that worker processes can share it."""

    def __init__(self, folder: Path) -> None:
        self.slices: list[tuple[Path, int]] = []
        for path in sorted(folder.glob("[!.]*.h5")):
            with h5py.File(path, "r") as file:
                self.slices += [(path, index) for index in range(len(file["kspace"]))]
        if not self.slices:
            raise shardloader.SourceError(f"{folder} holds no .h5 files. Give a fastMRI folder.")

    def __len__(self) -> int:
        return len(self.slices)

    def __getitem__(self, position: int) -> dict[str, object]:
        path, index = self.slices[position]
        with h5py.File(path, "r") as file:
            kspace = file["kspace"][index]
            sample = {
                "key": f"{path.stem}/{index}",
                "slice": index,
                "kspace": kspace.reshape(-1, *kspace.shape[-2:]),  # (coils, H, W)
            }
            if target := next((name for name in TARGETS if name in file), None):
                sample["target"] = file[target][index][None]
            if "mask" in file:  # Not stored as "mask", which means a segmentation.
                sample["sampled"] = file["mask"][()].astype(bool)
            return sample | {
                name: file.attrs[name] for name in ("acquisition", "max") if name in file.attrs
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("folders", nargs="+", metavar="SPLIT=FOLDER")
    parser.add_argument("--to", choices=["arrow", "hdf5"], default="arrow")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    if not all("=" in text for text in args.folders):
        parser.error("name each folder's split, as in train=multicoil_train")
    folders = dict(text.split("=", 1) for text in args.folders)
    splits = {split: Slices(Path(folder)) for split, folder in folders.items()}
    # Neither lies on k-space's grid, so neither may be cut or moved with it.
    roles = {n: "other" for one in splits.values() for n in one[0] if n in ("target", "sampled")}
    summary = shardloader.convert(
        splits, args.output, to=args.to, roles=roles, jobs=args.jobs, overwrite=args.overwrite
    )
    print(f"Wrote {summary.samples} slices to {args.output}")


if __name__ == "__main__":
    try:
        main()
    except shardloader.ShardLoaderError as error:
        sys.exit(str(error))
