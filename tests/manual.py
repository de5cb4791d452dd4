"""Follow a page of the manual as its reader would. CONTRIBUTING.md says which blocks run."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from shardloader.cli import convert, main

ROOT = Path(__file__).parents[1]
COMMANDS = {"convert-dataset": convert.main, "shardloader": main.main}


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def examples(page, languages="python|console"):
    return re.findall(rf"^```({languages})\n(.*?)^```", text_of(page), re.S | re.M)


def run_here(script, *arguments):
    """In this process, which has imported torch already."""
    with mock.patch.object(sys, "argv", [script, *arguments]):
        runpy.run_path(script, run_name="__main__")


def follow(page, names=(), python=run_here):
    """Works in the current folder, and returns the page's variables.

    `names` are those that the page leaves to its reader.
    """
    names = {"__name__": "__main__", **dict(names)}
    printed = None  # By the last command, if the last block ended in one.
    for language, text in examples(page, "python|console|text"):
        shown, printed = printed, None
        if language == "text":
            assert shown is None or text in shown
        elif language == "console":
            for line in re.findall(r"^\$ (.*)", text.replace("\\\n", ""), re.M):
                printed = _run(shlex.split(line, comments=True), python)
        elif file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text, "utf-8")
        else:
            exec(compile(text, page, "exec"), names)
    return names


def _run(words, python):
    name, *arguments = words
    if name == "python":
        script, *arguments = arguments
        python(script if Path(script).exists() else str(ROOT / script), *arguments)
        return None
    result = CliRunner().invoke(COMMANDS[name], arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"
    return result.output
