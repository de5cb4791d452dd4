import pytest

from shardloader import convert
from tests.conversion.trees import tree


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def run(root, tmp_path):
    """Add files of these names to the source tree, and convert it."""

    def run(names=(), **options):
        return convert(tree(root, names), tmp_path / "out", jobs=1, overwrite=True, **options)

    return run
