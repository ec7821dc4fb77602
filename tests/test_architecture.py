"""Imports point one way."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ulprit

PACKAGE = Path(ulprit.__file__).parent


def imports(folder):
    nodes = [node for file in (PACKAGE / folder).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    return {name.removeprefix("ulprit.").partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("core", "torch pytorch rules report launch simulator"),
        ("rules", "torch pytorch report launch simulator"),
        ("report", "torch numpy pytorch core rules launch simulator"),
        ("diagnosis", "torch pytorch rules launch simulator"),
        ("fused", "torch jax pytorch jaxprs report launch simulator"),
        ("kernels", "torch jax pytorch jaxprs launch simulator"),
        ("jaxprs", "torch pytorch launch simulator"),
        ("probing", "torch jax pytorch jaxprs launch simulator"),
        ("tracing", "torch jax pytorch jaxprs launch simulator"),
        ("search", "torch numpy pytorch simulator"),
        ("pytorch", "launch simulator"),
        ("launch", "torch numpy simulator"),
        ("simulator", "core rules pytorch report"),
    ],
)
def test_folder_keeps_to_its_layer(folder, forbidden):
    assert not imports(folder) & set(forbidden.split())


def test_private_pytorch_interfaces_are_in_one_file():
    users = [
        file.name for file in (PACKAGE / "pytorch").glob("*.py") if re.search(r"torch\._[a-zA-Z]", file.read_text())
    ]
    assert users == ["hooks.py"]


def test_command_line_loads_no_numerical_library():
    probe = "import sys, ulprit.cli; print({'numpy', 'scipy', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout == "set()\n"
