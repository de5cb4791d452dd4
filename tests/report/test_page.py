"""The page in a real browser, and users' text staying text there and in the CSV."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from shardloader.report import review
from tests.builders import write_shards
from tests.report.cases import report, sound_case
from tests.shards.cohorts import edit_manifest, with_table

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
MARKUP = '</script><img src=x onerror="document.title=1"><!-- $title'
FORMULAS = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1"]
CLASS = "<b>&=cmd 海马"
COUNT = 52

# Works the page as a user would, from outside it, and writes down what it shows.
DRIVER = """<iframe src="report.html" width="1300"></iframe><pre id="seen"></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const keys = () => all("#cases .key").map((key) => key.textContent);
  const press = (name) => all("button").find((button) => button.textContent === name).click();
  const enter = (id, value, event) => {
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new Event(event));
  };
  const found = { first: keys(), text: all("section, #cases").map((e) => e.textContent).join() };
  found.widths = [...new Set(all("img").map((picture) => picture.naturalWidth))];
  all(".picture")[0].click();
  found.tooWide = all("html, #cases, #cases td, #classes").filter(
    (one) => one.scrollWidth > one.clientWidth).length;
  found.legend = all("#classes i").map((swatch) => swatch.style.background);
  page.getElementById("outlines").click();
  found.layers = all("#cases img").slice(1, 3).map((e) => getComputedStyle(e).visibility);
  press("Next"); found.second = keys();
  press("age"); press("age"); found.oldest = keys()[0];
  all("#classes button")[0].click(); found.lacking = keys()[0];
  found.sorted = all(".sorted")[0].textContent;
  enter("search", "CASE4", "input"); found.searched = keys().length;
  enter("search", "", "input"); enter("kind", "empty mask", "change"); found.empty = keys();
  seen.textContent = JSON.stringify(found);
};</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases = [sound_case(number) for number in range(COUNT)]
    cases[30]["mask"][:] = 0
    cases[30]["key"] = MARKUP
    cases[1]["key"] = "long" * 100
    columns = {
        "key": [case["key"] for case in cases],
        "split": [MARKUP] * COUNT,
        "label": [MARKUP] * COUNT,
        "age": [number - 1.5 for number in range(COUNT)],
        "=note": FORMULAS + ['a,"b"\n;=c'] * (COUNT - len(FORMULAS)),
        "problems": [MARKUP] * COUNT,
        **{f"{'wide' * 20}{number}": ["x" * 200] * COUNT for number in range(30)},
    }
    folder = write_shards(tmp_path_factory.mktemp("page") / "shards", cases)
    with_table(folder, columns, ["key", "label"], [MARKUP])
    edit_manifest(folder, lambda m: m["fields"]["mask"].update(classes={"1": CLASS}))
    return folder


@pytest.fixture(scope="module")
def rows(folder):
    return report(folder)


def test_no_cell_of_the_csv_is_a_formula(rows):
    notes = [row["'=note"] for row in rows]
    assert notes[:7] == ["'" + formula for formula in FORMULAS] + ['a,"b"\n;=c']
    assert rows[0]["age"] == "-1.5"
    assert (rows[0]["problems"], rows[0]["problems_column"]) == ("", MARKUP)
    assert float(rows[30][f"mask_1_{CLASS}_ml"]) == 0


def test_the_page_holds_no_markup_of_the_users_and_no_address(folder, rows):
    page = (folder.parent / "report.html").read_text("utf-8")
    assert "<img" not in page and "<!--" not in page and "://" not in page and "<b>" not in page


def test_a_large_cohort_lists_its_worst_cases_with_their_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MOST_LISTED", 2)
    cases = [sound_case(number) for number in range(4)]
    cases[3]["mask"][:] = 0
    assert len(report(write_shards(tmp_path / "s", cases))) == 4
    page = (tmp_path / "report.html").read_text("utf-8")
    listed = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["cases"]
    assert [case["cells"][0] for case in listed if case["thumbnail"]] == ["case3", "case0"]
    assert "lists the worst 2" in page


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_the_page_sorts_filters_and_shows_text_as_text_in_a_browser(folder, rows, tmp_path):
    driver = folder.parent / "driver.html"
    driver.write_text(DRIVER)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"  # It refuses to start as root otherwise.
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    shown = subprocess.run([*command, driver.as_uri()], capture_output=True, check=True).stdout
    seen = json.loads(html.unescape(re.search(r'"seen">(.*?)</pre>', shown.decode())[1]))
    assert seen["first"][:2] == [MARKUP, "case0"]
    assert sorted(seen["first"] + seen["second"]) == sorted(row["key"] for row in rows)
    assert (len(seen["first"]), seen["widths"]) == (50, [3 * 32, 3 * review.THUMBNAIL_SIDE])
    assert (seen["oldest"], seen["searched"], seen["empty"]) == ("case51", 11, [MARKUP])
    assert f"class {MARKUP}" in seen["text"]
    assert (seen["lacking"], seen["sorted"]) == (MARKUP, f"1 {CLASS} (ml)0")
    assert (seen["tooWide"], seen["legend"]) == (0, ["rgb(255, 51, 51)"])
    assert seen["layers"] == ["visible", "hidden"]
