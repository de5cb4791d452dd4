import pytest

from shardloader import patch_dataloader


@pytest.fixture
def patched():
    patch = patch_dataloader()
    yield patch
    patch.undo()
