"""What import-linter cannot see. Its contracts are in pyproject.toml."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import ulprit

PACKAGE = Path(ulprit.__file__).parent
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")}


def files_with(pattern, folder=""):
    return {name for name, text in SOURCES.items() if name.startswith(folder) and re.search(pattern, text)}


def test_only_judging_gives_verdicts():
    givers = files_with(r"(Problem|Judgement|Finding)\(\s*Verdict\.(BUG|IMPRECISE|ROUNDING|EXACT)")
    assert {name.partition("/")[0] for name in givers} == {"judging"}


def test_nothing_is_decided_by_the_wording_of_a_problem():
    assert not files_with(r"\.(summary|description)( [=!]= |\.(startswith|endswith|replace))| in \w+\.summary")


def test_private_interfaces_stay_in_their_files():
    users = files_with(r"(?<![\"\w])(?<!import )torch\._[a-zA-Z]", "frontends/")
    assert {name for name in users if "/transparency/" not in name} == {
        "frontends/torch/runtime/hooks.py",
        "frontends/torch/runtime/backends.py",
        "frontends/torch/compiled/compiler.py",
    }
    assert files_with(r"jax\._src") == {"frontends/jax/hooks.py"}


def test_each_numeric_constant_has_a_comment():
    bare = []
    for name, text in SOURCES.items():
        lines = text.splitlines()
        for node in (each for each in ast.parse(text).body if isinstance(each, ast.Assign)):
            parts = list(ast.walk(node.value))
            is_a_number = {type(each.value) for each in parts if isinstance(each, ast.Constant)} in (
                {int},
                {float},
                {int, float},
            )
            is_plain = not any(isinstance(each, ast.Call | ast.Dict | ast.Lambda) for each in parts)
            if is_a_number and is_plain and "#" not in "".join(lines[node.lineno - 2 : node.end_lineno]):
                bare.append(f"{name}:{node.lineno}")
    assert not bare


def test_the_tests_mirror_the_source():
    tests = Path(__file__).parent
    folders = {file.parent.relative_to(tests) for file in tests.rglob("test_*.py")}
    assert not [each for each in folders if not (PACKAGE / each).is_dir()]


def test_what_starts_before_the_program_loads_no_numerical_library():
    probe = "import sys, ulprit.cli, ulprit.commands.run.inside; print({'numpy', 'scipy', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout == "set()\n"
