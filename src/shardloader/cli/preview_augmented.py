"""A contact sheet of what the model sees: in each row a stored sample, and then augmented ones."""

import ast
from collections.abc import Iterator

import click
import numpy as np
from PIL import Image

from shardloader.augmentation.augment import Augment
from shardloader.cli.preview import captioned, cards_in_a_row, laid_out, views_of
from shardloader.datasets.grids import grid_of
from shardloader.datasets.patches import RandomPatches
from shardloader.datasets.shard_dataset import ShardDataset
from shardloader.datasets.snapshot import Snapshot
from shardloader.sampling.order import hashed
from shardloader.schema import Array
from shardloader.shards.folder import ShardFolder

_ROWS = 5


def augmented_sheet(folder: ShardFolder, steps: str, patch: int | None) -> Image.Image:
    """Draws the training split, or else the first. The same folder gives the same picture."""
    splits = list(folder.manifest.splits)
    stored = ShardDataset(folder.path, split="train" if "train" in splits else splits[0])
    plain = stored.snapshot()
    try:
        augment = _parsed(steps)
        if patch is None:
            stored.augment = augment
            augmented = stored.snapshot()
        else:
            augmented = RandomPatches(stored, patch, augment=augment).snapshot()
        cards = list(_cards(plain, augmented, augment))  # Some faults show only in a sample.
    except (TypeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--augment") from None
    return laid_out(cards)


def _parsed(steps: str) -> Augment:
    """The text is read as the arguments of a call, and never run."""
    try:
        call = ast.parse(f"Augment({steps})", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError(steps)
        if list(map(ast.unparse, call.args)) not in ([], ["nnunet"]):
            raise ValueError(steps)
        keywords = {str(one.arg): ast.literal_eval(one.value) for one in call.keywords}
    except (SyntaxError, ValueError):
        raise ValueError(
            f'{steps!r} is neither nnunet nor keywords such as "rotate=15, flip=(0,)".'
        ) from None
    return Augment.nnunet(**keywords) if call.args else Augment(**keywords)


def _cards(plain: Snapshot, augmented: Snapshot, augment: Augment) -> Iterator[Image.Image]:
    name = grid_of(plain.shards, plain.fields).main
    for index in np.linspace(0, len(plain) - 1, min(len(plain), _ROWS)).astype(int).tolist():
        stored = _read(plain, index, None)
        key = str(stored.get("key", index))
        first = captioned(views_of(stored, plain.fields, name), key, "as stored")
        yield first
        for draw in hashed(np.arange(1, cards_in_a_row(first.width)), index):
            sample = _read(augmented, index, np.array([draw]))
            if "affine" in stored:  # The sample's own would undo its flips.
                sample["affine"] = stored["affine"]
            steps = ", ".join(augment.recipe.taken(int(draw))) or "no step was drawn"
            yield captioned(views_of(sample, augmented.fields, name), key, steps)


def _read(source: Snapshot, index: int, draws: Array | None) -> dict[str, Array]:
    (sample,) = source.read_samples(np.array([index], np.int64), draws)
    return {name: np.asarray(value) for name, value in sample.items()}
