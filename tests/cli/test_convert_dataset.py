import inspect
import os
import shlex

import pytest
from click.testing import CliRunner

from shardloader import convert
from shardloader.cli.convert import main
from tests.conversion.trees import (
    by_key,
    environment,
    python,
    tree,
    without_spawning,  # noqa: F401
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path / "mri", "ad/a ad/b cn/c")

    def run(line):
        return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)

    return run


def test_the_summary_says_what_was_made_and_its_last_line_loads_it(run, tmp_path):
    (tmp_path / "mri/notes.txt").write_text("hello")
    result = run("mri --to hdf5")
    assert result.exit_code == 0
    for fact in ("classes", "int16 (1, 4, 5, 6)", "ad (2), cn (1)", "1 hdf5 shard", "notes.txt"):
        assert fact in result.output
    names = {}
    exec(result.output.splitlines()[-1].removeprefix("  load").strip(), names)
    with names["loader"] as loader:
        assert sorted(next(iter(loader))["key"]) == ["ad/a", "ad/b", "cn/c"]
    assert "up to date" in run("mri --to hdf5").output


def test_python_keywords_mirror_the_flags():
    only_in_python = {"transform", "executor", "storage_options"}
    keywords = set(inspect.signature(convert).parameters) - only_in_python
    assert {option.name for option in main.params if option.expose_value} == keywords


def test_flags_reach_the_conversion(run, tmp_path):
    (tmp_path / "t.csv").write_text("scan,age,sex\na,1,F\nb,2,M\nc,3,F\n")
    result = run(
        "mri --to arrow -o here --field 'image=*/{id}.nii.gz' --labels t.csv --id-column scan "
        "--label-column sex --column age --split train=0.67,val=0.33 --size 2,3,4 --dtype float16"
    )
    assert "train 2, val 1" in result.output
    assert "loading needs split=" in result.output
    sample = by_key(tmp_path / "here")["b"]
    assert (sample["image"].shape, sample["label"], sample["age"]) == ((1, 2, 3, 4), 1, 2)


def test_a_table_inside_the_source_is_not_listed_as_ignored(run, tmp_path):
    (tmp_path / "mri/t.csv").write_text("id,label\na,x\nb,y\nc,x\n")
    assert "ignored" not in run("mri --to arrow --labels mri/t.csv").output


def test_bad_data_exits_1_without_a_traceback(run, tmp_path):
    for name in ("ad/x.nii", "cn/y.png"):
        (tmp_path / "mri" / name).touch()
    result = python("-m", "shardloader.cli.convert", "mri", "--to", "arrow")
    assert result.returncode == 1
    assert all(text in result.stderr for text in ("x.nii", "y.png", "--on-error skip"))
    assert "Traceback" not in result.stderr
    skipping = run("mri --to arrow --on-error skip")
    assert skipping.exit_code == 0
    assert sum(line.startswith("warning: ") for line in skipping.output.splitlines()) == 2


def test_a_dry_run_exits_as_the_real_one_would(run, tmp_path):
    assert run("mri --to arrow --dry-run").exit_code == 0
    (tmp_path / "mri/ad/x.nii").touch()
    result = run("mri --to arrow --dry-run")
    assert (result.exit_code, "x.nii is empty" in result.output) == (1, True)
    assert run("mri --to arrow --dry-run --on-error skip").exit_code == 0
    assert not (tmp_path / "mri.shards").exists()


@pytest.mark.parametrize(
    "line",
    [
        "mri",
        "nowhere --to arrow",
        "mri --to zarr",
        "mri --to arrow --jobs 0",
        "mri --to arrow --shard-size lots",
        "mri --to arrow --split train=0.9",
        "mri --to arrow --size big",
        "mri --to arrow --orient XYZ",
        "mri --to arrow --field image",
        "mri --to arrow --labels nothing.csv",
    ],
)
def test_bad_usage_exits_2(run, line):
    assert run(line).exit_code == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses such names")
@pytest.mark.parametrize("flags", ["", "--dry-run", "--on-error skip"])
def test_names_cannot_steer_the_terminal(run, tmp_path, flags):
    tree(tmp_path / "mri", ["\x1b]0;owned\x07[red]/d"])
    (tmp_path / "mri/ad/\x1b[2J\nwarning: fake.nii").touch()
    output = run(f"mri --to arrow {flags}").output
    assert r"\x1b[2J\nwarning: fake" in output
    assert output.replace("\n", "").isprintable()


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(run):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    import fcntl
    import struct
    import subprocess
    import sys

    arguments = ["-m", "shardloader.cli.convert", "mri", "--to", "arrow", "--overwrite"]
    assert python(*arguments).stderr.startswith("converting 3 samples, about")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, *arguments], stderr=theirs, env=environment(), check=True)
    assert b"\rconverting:" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
