import json
import re
import shlex

import pytest
from click.testing import CliRunner

from benchmarks import cohort, conversion
from shardloader.cli import convert, main
from tests.conversion.trees import (
    REPOSITORY,
    tree,
    without_spawning,  # noqa: F401
)

PAGES = {
    name: (REPOSITORY / "docs/reference" / name).read_text()
    for name in ("converting.md", "layouts.md")
}


def blocks(language):
    return [
        b for page in PAGES.values() for b in re.findall(rf"```{language}\n(.*?)```", page, re.S)
    ]


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path / "mri", "ad/a ad/b cn/c cn/d")
    tree(tmp_path / "study", [f"{case}/{role}" for case in "ab" for role in ("t1", "t2", "seg")])


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples_run(code, tmp_path):
    exec(code, {})
    assert list(tmp_path.glob("*.shards/manifest.json"))


@pytest.mark.parametrize("session", blocks("console"), ids=lambda session: str(len(session)))
def test_console_examples_run(session, tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row in [("id", "diagnosis", "age"), *((name, "AD", 70) for name in "abcd")]:
        workbook.active.append(row)
    workbook.save(tmp_path / "visits.xlsx")
    for line in session.replace("\\\n", "").splitlines():
        _, name, *arguments = shlex.split(line, comments=True)
        command = {"convert-dataset": convert.main, "shardloader": main.main}[name]
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_every_flag_is_documented():
    flags = {flag for option in convert.main.params for flag in option.opts if flag[0] == "-"}
    assert {flag for flag in flags if flag not in PAGES["converting.md"]} <= {
        "--version",
        "--output",
    }


def test_the_benchmark_times_every_contender(capsys):
    sizes = ["--volumes", "2", "--shape", "8", "8", "8", "--files", "3"]
    conversion.main([*sizes, "--repeats", "1", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert (len(results["conversion"]), results["planning"][0]["files"]) == (3, 3)


def test_the_changing_cohort_prints_what_its_page_shows(tmp_path):
    tree(tmp_path / "adni", [f"sub-{n:03}_v1" for n in range(20)])
    tree(tmp_path / "arrivals", "sub-003_v2 sub-020_v1")
    rows = [f"sub-{n:03},{('CN', 'AD')[n % 2]},00{n % 3}\n" for n in range(20)]
    (tmp_path / "visits.csv").write_text("".join(["id,diagnosis,site\n", *rows]))
    page, names = (REPOSITORY / "docs/how-to/changing-cohort.md").read_text(), {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "python":
            exec(text, names)
        elif language == "console":
            for _, name, *arguments in map(shlex.split, text.splitlines()):
                command = {"convert-dataset": convert.main, "shardloader": main.main}[name]
                result = CliRunner().invoke(command, arguments, catch_exceptions=False)
                assert result.exit_code == 0, result.output
        else:
            assert text in result.output


def test_the_cohort_benchmark_measures_growth_and_an_update(capsys):
    pytest.importorskip("resource")
    cohort.main(
        ["--files", "3", "--scans", "8", "--shape", "4", "4", "4", "--repeats", "1", "--json"]
    )
    results = json.loads(capsys.readouterr().out)
    assert [row["files"] for row in results["growth"]] == [3]
    assert [row["cpu_seconds"] > 0 for row in results["relabelling"]] == [True] * 3
