import shlex
import sys
from pathlib import Path

import pytest

from shardloader import SourceError, convert, extras
from tests.conversion.trees import tree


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


def test_a_missing_extra_is_explained_once_however_many_files_need_it(tmp_path, monkeypatch):
    source = tree(tmp_path / "source", ["a", "b", "c"])
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)
    with pytest.raises(SourceError, match="2 more for lack of the resample extra") as caught:
        convert(source, tmp_path / "out", spacing=0.7, jobs=1)
    assert str(caught.value).count("pip install") == 1
