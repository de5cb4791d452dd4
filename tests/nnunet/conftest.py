import os
from importlib.util import find_spec
from unittest import mock

import pytest

collect_ignore_glob = [] if find_spec("nnunetv2") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _own_variables():
    with mock.patch.dict(os.environ, nnUNet_n_proc_DA="0"):
        yield
