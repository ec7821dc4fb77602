"""Nothing of the user's is lost in a report's folder."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from running import ULPRIT, run, write

import ulprit
from ulprit.errors import UsageError
from ulprit.report.folder import Folder
from ulprit.report.publish import publish
from ulprit.report.storage import load

SAMPLE = Path(__file__).parents[1] / "samples/report-format-1.json"


def repros(folder):
    return {each.name: each.read_text() for each in folder.glob("repro/*")}


def clean_run(folder):
    with ulprit.check(quiet=True, out=folder):
        torch.ones(1)


def test_only_the_repros_of_the_earlier_report_are_removed(tmp_path):
    own = {"01_notes.md": "notes", "1_scatter.md": "more notes", "7_crash.py": "print(1)"}
    for name, text in own.items():
        write(tmp_path, text, f"repro/{name}")
    publish(load(SAMPLE), tmp_path)
    assert repros(tmp_path).keys() - own.keys() == {"2_scatter.py", "2_scatter.md"}
    clean_run(tmp_path)
    assert repros(tmp_path) == own


def test_an_edited_repro_is_the_users(tmp_path):
    publish(load(SAMPLE), tmp_path)
    script = tmp_path / "repro/1_scatter.py"
    script.write_text("edited")
    os.utime(script, (0, (tmp_path / "report.json").stat().st_mtime + 1))
    clean_run(tmp_path)
    assert repros(tmp_path) == {"1_scatter.py": "edited"}


def test_a_repro_that_is_the_commands_input_stays(tmp_path):
    publish(load(SAMPLE), tmp_path)
    before = repros(tmp_path)
    with Folder(tmp_path, inputs=[tmp_path / "repro/1_scatter.py"]) as folder:
        folder.remove_leftovers(keep=None)
    assert repros(tmp_path) == before


@pytest.mark.slow
def test_compare_keeps_its_own_input(tmp_path):
    (tmp_path / "repro").mkdir()
    np.savez(file := tmp_path / "repro/2024_run.npz", A=np.ones((2, 2)), C=np.full((2, 2), 2.0))
    command = [*ULPRIT, "compare", f"{file}:C", "--op=matmul", *[f"--input={file}:A"] * 2, "--out=."]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0 and file.exists()


@pytest.mark.parametrize("name", ["report.json", "report.html", "calls.jsonl", "trace.bin", "trace.jsonl"])
def test_a_foreign_file_is_refused_before_the_program_starts(tmp_path, name):
    (tmp_path / name).write_text('{"accuracy": 0.9}')
    result = run(tmp_path, "--out=.", "--trace", write(tmp_path, "print('started')"))
    assert (result.returncode, result.stdout) == (2, "") and f"{name} is not from ulprit" in result.stderr
    assert (tmp_path / name).read_text() == '{"accuracy": 0.9}'


def test_files_that_are_not_needed_and_those_that_the_program_writes_stay(tmp_path):
    (tmp_path / "trace.jsonl").write_text("own")
    result = run(tmp_path, "--out=.", write(tmp_path, "open('report.html', 'w').write('own')"))
    assert "report.html is not from ulprit" in result.stderr
    assert [(tmp_path / name).read_text() for name in ("trace.jsonl", "report.html")] == ["own", "own"]


def test_a_folder_in_use_is_refused_but_can_be_looked_at(tmp_path):
    publish(load(SAMPLE), tmp_path)
    with Folder(tmp_path):
        with pytest.raises(UsageError, match="another run"):
            clean_run(tmp_path)
        shown = subprocess.run([*ULPRIT, "report", ".", "--out=."], cwd=tmp_path, capture_output=True, text=True)
        assert shown.returncode == 1 and "not over yet" in shown.stderr
    clean_run(tmp_path)
