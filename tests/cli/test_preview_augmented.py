import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from shardloader import convert
from shardloader.cli.main import main


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Pictures whose left half is bright."""
    image = np.zeros((1, 24, 24), np.float32)
    image[..., :12] = 1
    folder = tmp_path_factory.mktemp("preview") / "shards"
    return convert([{"image": image}] * 3, folder).path


def inspect(shards, *options):
    return CliRunner().invoke(main, ["inspect", str(shards), *map(str, options)])


def test_each_row_shows_the_stored_sample_and_then_augmented_ones(shards, tmp_path):
    result = inspect(shards, "--preview", tmp_path / "sheet.png", "--augment", "flip=(1,)")
    assert result.exit_code == 0, result.output
    is_left_bright = np.asarray(Image.open(tmp_path / "sheet.png"))[100::232, 50::202, 0] > 200
    assert is_left_bright.shape == (3, 4) and is_left_bright[:, 0].all()
    assert 0 < is_left_bright[:, 1:].mean() < 1


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--augment", "nnunet, rotation=5"], "Did you mean rotate"),
        (["--augment", "flip=(2,)"], "2 spatial axes"),
        (["--augment", "rotate=print(1)"], "neither nnunet nor keywords"),
        (["--augment", "rotate=5)(noise=1"], "neither nnunet nor keywords"),
        (["--patch", 8], "--augment with --patch"),
    ],
)
def test_wrong_steps_are_a_usage_error(shards, tmp_path, options, advice):
    result = inspect(shards, "--preview", tmp_path / "sheet.png", *options)
    assert result.exit_code == 2 and advice in result.output


def test_samples_that_cannot_be_augmented_are_explained(tmp_path):
    shards = convert([{"image": np.ones((1, 8, 8)), "mask": np.ones((1, 9, 9))}], tmp_path / "s")
    result = inspect(shards.path, "--preview", tmp_path / "sheet.png", "--augment", "flip=(1,)")
    assert result.exit_code == 2 and "one grid" in result.output
