"""`ulprit report`, and the page that it writes."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ulprit import cli

SAMPLE = Path(__file__).parents[1] / "samples" / "report-format-1.json"
MARKUP = "<img src=x onerror=alert(1)>\"'`[a](b)\x1b[31m"


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["ulprit", "report", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    return run


def saved(folder, change=lambda data: None):
    data = json.loads(SAMPLE.read_text())
    change(data)
    Path(folder).mkdir()
    Path(folder, "report.json").write_text(json.dumps(data))
    return folder


def repro_files():
    return sorted(file.name for file in Path("ulprit-report/repro").iterdir())


def test_report_is_shown_again_with_its_files_and_exit_code(report):
    code, text = report(saved("old"))
    assert code == 1 and text.startswith("ulprit: BUG in aten.scatter.src")
    assert json.loads(Path("ulprit-report/report.json").read_text()) == json.loads(SAMPLE.read_text())
    assert repro_files() == ["1_scatter.md", "1_scatter.py"]
    assert report("ulprit-report/report.html") == (code, text)


def test_merge_adds_up_and_keeps_each_machine(report):
    other = saved("b", lambda data: data["environment"].update(python="9.9"))
    report(saved("a"), other, "a/report.json")
    one, merged = json.loads(SAMPLE.read_text()), json.loads(Path("ulprit-report/report.json").read_text())
    assert merged["coverage"]["calls"] == 2 * one["coverage"]["calls"]
    assert [(each["count"], each["calls"]) for each in merged["findings"]] == [
        (2 * each["count"], 2 * each["calls"]) for each in one["findings"]
    ]
    assert [each["python"] for each in merged["merged_environments"]] == [one["environment"]["python"], "9.9"]


def test_merge_never_replaces_one_of_its_inputs(report):
    code, text = report(saved("ulprit-report"), saved("b"))
    assert code == 2 and "--out" in text
    assert json.loads(Path("ulprit-report/report.json").read_text()) == json.loads(SAMPLE.read_text())


def test_earlier_repros_go_and_the_users_files_stay(report):
    report(saved("a"))
    Path("ulprit-report/repro/notes.md").write_text("mine")
    report(saved("clean", lambda data: data.update(findings=[], ops=[], verdict="unchecked")))
    assert repro_files() == ["notes.md"]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (None, "cannot read"),
        ("", "is not a whole report"),
        (SAMPLE.read_text()[:900], "is not a whole report"),
        ("[" * 100_000, "nested too deeply"),
        ('{"format": 99}', "needs a newer ulprit"),
        ('{"format": 1}', "coverage is missing"),
        (SAMPLE.read_text().replace('"line": 10', '"line": "ten"'), "findings[0].where.line cannot be 'ten'"),
        (json.dumps({**json.loads(SAMPLE.read_text()), "findings": []}), "do not bear out its verdict"),
    ],
    ids=range(8),
)
def test_bad_report_gets_one_clear_message(report, contents, words):
    if contents is not None:
        Path("x.json").write_text(contents)
    code, text = report("x.json")
    assert code == 2 and words in text and len(text.splitlines()) == 1


def with_markup(data):
    for finding in data["findings"]:
        finding.update(module=MARKUP, inputs=[MARKUP], triggers=[MARKUP], op=f"../{MARKUP}", repro="../../x.py")
        finding["where"].update(file=MARKUP, code=MARKUP)
        finding["diagnosis"]["repro"]["script"] += "# ``` </pre><script>alert(1)</script>\n"
    data["closeness"]["modules"] = {MARKUP: 0.5}


def test_markup_stays_text(report):
    _, text = report(saved("a", with_markup))
    page, [markdown] = Path("ulprit-report/report.html").read_text(), Path("ulprit-report/repro").glob("*.md")
    assert "\x1b" not in text + page and MARKUP[:-5] in text
    assert "<img" not in page and "<script" not in page and MARKUP[:-5] in html.unescape(page)
    prose = re.sub(r"````python.*?````|^# `[^`]*`", "", markdown.read_text(), flags=re.DOTALL)
    assert not re.search(r"(?<!\\)(<|\]\()", prose)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_in_a_browser_has_the_verdict_first_and_needs_nothing_else(report, tmp_path):
    report(saved("a", with_markup))
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command = ["chromium", "--headless", "--disable-gpu", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "ulprit-report/report.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    body = dom.partition("<body>")[2]
    assert re.sub("<.*?>", "", body).strip().startswith("BUG in")
    assert {"svg", "rect", "pre"} <= set(re.findall(r"<(\w+)", body)) and not re.search(
        "<(img|script|link)|https?:", dom
    )
    for title in ("Error map", "Zoom on", "Distribution of the error", "Failure against size", "How close"):
        assert title in body


def test_report_with_only_the_required_fields_opens(report):
    finding = {"verdict": "bug", "kind": "mutated-input", "op": "aten.scatter.src", "device": "hpu:0", "count": 6}
    finding.update(where={"file": "sample.py", "line": 12}, summary="it is wrong")
    coverage = {"calls": 410, "checked": 188, "unchecked": 2}
    data = {"format": 1, "verdict": "bug", "coverage": coverage, "findings": [finding], "environment": {}}
    Path("x.json").write_text(json.dumps(data))
    code, text = report("x.json")
    assert code == 1 and "188 of 190 computing calls" in text and "sample.py:12" in text


def test_a_doubt_is_no_pass_even_where_one_was_stored(report):
    def with_a_doubt(data):
        data["findings"] = [{**data["findings"][0], "verdict": "unchecked", "kind": "inconclusive"}]
        data["ops"] = [
            {**row, "verdict": "rounding"} if row["verdict"] in ("bug", "imprecise") else row for row in data["ops"]
        ]
        data["verdict"] = "rounding"

    code, text = report(saved("old", with_a_doubt))
    assert code == 0 and text.startswith("ulprit: no verdict: aten.scatter.src at")
    assert json.loads(Path("ulprit-report/report.json").read_text())["verdict"] == "unchecked"
