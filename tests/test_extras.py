import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from shardloader import SourceError, convert, extras
from tests.conversion.trees import tree

# pyarrow goes by this number, so it refuses just as it does with the real NumPy 1.
UNDER_NUMPY_1 = "import numpy, torch; numpy.__version__ = '1.26.4'\n"
needs_a_pyarrow_that_refuses = pytest.mark.skipif(
    int(pyarrow.__version__.partition(".")[0]) < 26, reason="this pyarrow accepts NumPy 1"
)


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_the_advice_names_the_packages_of_each_extra():
    tomllib = pytest.importorskip("tomllib")  # Python 3.11 and later.
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    declared = project["project"]["optional-dependencies"]
    del declared["all"]
    assert declared == extras.PACKAGES


@pytest.mark.parametrize(("numpy", "kept"), [("2.0.0", []), ("1.26.4", ["numpy<2"])])
def test_a_missing_package_gives_a_command_that_keeps_numpy_1(monkeypatch, numpy, kept):
    monkeypatch.setattr(np, "__version__", numpy)
    with pytest.raises(SourceError, match="absent is needed") as caught:
        extras.require("absent.module", "resample")
    command = str(caught.value).partition("run: ")[2]
    assert shlex.split(command) == ["pip", "install", "scipy>=1.11.1", *kept]


def test_a_missing_extra_is_explained_once_however_many_files_need_it(tmp_path, monkeypatch):
    source = tree(tmp_path / "source", ["a", "b", "c"])
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)
    with pytest.raises(SourceError, match="2 more for lack of the resample extra") as caught:
        convert(source, tmp_path / "out", spacing=0.7, jobs=1)
    assert str(caught.value).count("pip install") == 1


@needs_a_pyarrow_that_refuses
@pytest.mark.parametrize("name", ["convert", "ShardDataset", "ShardLoader", "for_nnunet(None)"])
def test_a_refusal_of_numpy_1_names_the_cause_and_the_command(name):
    result = run_python(f"{UNDER_NUMPY_1}import shardloader; shardloader.{name}")
    cause, _, command = result.stderr.splitlines()[-1].partition("run: ")
    assert "too new for NumPy 1.26.4 (pyarrow requires NumPy 2" in cause
    assert shlex.split(command)[:5] == ["pip", "install", "numpy<2", "pyarrow<26", "h5py"]


@pytest.mark.parametrize(
    ("numpy", "error"),
    [
        ("1.26.4", ImportError("libGL.so.1: cannot open shared object file")),
        ("1.26.4", ModuleNotFoundError("No module named 'msgpack_numpy'")),
        ("2.0.0", ImportError("numpy.core.multiarray failed to import")),
    ],
)
def test_other_import_errors_are_not_blamed_on_numpy_1(monkeypatch, numpy, error):
    monkeypatch.setattr(np, "__version__", numpy)
    with pytest.raises(ImportError) as caught, extras.explaining_numpy_1():
        raise error
    assert caught.value is error


def test_neither_the_package_nor_its_commands_import_numpy_before_they_need_it():
    code = "import sys, shardloader.cli.main; print(sys.modules.keys() & {'numpy', 'pyarrow'})"
    assert run_python(code).stdout.strip() == "set()"
