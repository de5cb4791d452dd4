"""Results as docs/benchmarks.md shows them: a table, and a line with its command and hardware."""

import math
import platform
import re
import subprocess
from pathlib import Path

import torch

import shardloader
from benchmarks.harness import Figure
from shardloader.machine import usable_cores

ROOT = Path(__file__).parents[1]
PATH = ROOT / "docs" / "benchmarks.md"
UNSTEADY = "†"
_FILLER = re.compile(r"\(R\)|\(TM\)| Processor| CPU| @.*")  # In a processor's name.


def question(benchmark):
    return benchmark.__doc__.splitlines()[0]


def rounded(value):
    """To two digits, since repeats agree only within a fifth."""
    value = float(f"{value:.2g}")
    decimals = 1 - math.floor(math.log10(value)) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def cell(value):
    """Figures are rounded, and counts are exact."""
    if isinstance(value, Figure):
        return rounded(value.value) + ("" if value.is_steady else UNSTEADY)
    if isinstance(value, int):
        return f"{value:,}"
    return value or ""


def table(rows):
    """Rows are dicts, and may lack some columns."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [_line(titles), "|---" * len(titles) + "|"]
    lines += [_line(cell(row.get(title)) for title in titles) for row in rows]
    return "\n".join(lines) + "\n"


def _line(cells):
    return "| " + " | ".join(cells) + " |"


def caption(name, bench, rows):
    arguments = f'"{name} --hippocampus FOLDER"' if bench.used_hippocampus else name
    text = f"`make bench ARGS={arguments}` on {_hardware(bench.device)}, {_revision()}."
    if any(cell(value).endswith(UNSTEADY) for row in rows for value in row.values()):
        text += f" {UNSTEADY}Repeats disagreed."
    if bench.left_out:
        text += f" Run without {', '.join(sorted(bench.left_out))}."
    return text + "\n"


def _hardware(device):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    cores = f"{usable_cores()} {_FILLER.sub('', name)} cores"
    if device in (None, "cpu"):
        return cores
    return f"{torch.get_device_module(torch.device(device)).get_device_name(device)} and {cores}"


def _revision():
    if not (ROOT / ".git").exists():
        return f"version {shardloader.__version__}"
    command = ["git", "-C", ROOT, "rev-parse", "--short", "HEAD"]
    return f"commit {subprocess.check_output(command, text=True).strip()}"


def find_result(text, name):
    """Where a benchmark's table and caption stand in `text`."""
    found = re.search(rf'^(\|.*\n)+\n`make bench ARGS="?{name}[ `].*\n', text, re.MULTILINE)
    if not found:
        raise LookupError(f"No table has the line `make bench ARGS={name}` under it. Add one.")
    return found


def with_result(text, name, result):
    old = find_result(text, name)
    return text[: old.start()] + result + text[old.end() :]


def rows_of(text, name):
    """A benchmark's table in `text`, as dicts of its cells."""
    lines = [line for line in find_result(text, name)[0].splitlines() if line.startswith("|")]
    titles, _, *rows = ([one.strip() for one in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]
