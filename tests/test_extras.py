import shlex
from pathlib import Path

import pytest

from shardloader import SourceError, extras


def test_the_advice_names_the_packages_of_each_extra():
    tomllib = pytest.importorskip("tomllib")  # Python 3.11 and later.
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    declared = project["project"]["optional-dependencies"]
    del declared["all"]
    assert declared == extras.PACKAGES


def test_a_missing_package_gives_a_command_that_needs_no_clone():
    with pytest.raises(SourceError, match="absent is needed") as caught:
        extras.require("absent.module", "resample")
    command = str(caught.value).partition("run: ")[2]
    assert shlex.split(command) == ["pip", "install", "scipy>=1.11"]
