import json
import sys
from pathlib import Path

import pytest

from ulprit import cli


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Returns its exit code, its summary and report.json."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["ulprit", "compare", *args])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        file = Path("ulprit-report/report.json")
        return ending.value.code, capsys.readouterr().err, json.loads(file.read_text()) if file.exists() else None

    return run
