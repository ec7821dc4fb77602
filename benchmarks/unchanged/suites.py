"""Other people's tests, with and without `--ulprit`. They are downloaded into a scratch folder, and stay there."""

import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree


@dataclass(frozen=True)
class Suite:
    package: str
    version: str
    tests: list
    one_in: int = 1
    source: str = "."
    needs: tuple = ()
    variables: dict = field(default_factory=dict)


SUITES = [
    Suite("einops", "0.8.2", ["einops/tests"], variables={"EINOPS_TEST_BACKENDS": "torch"}),
    Suite(
        "tensorly",
        "0.10.0",
        ["tensorly/tests", "tensorly/tenalg", "tensorly/metrics"],
        variables={"TENSORLY_BACKEND": "pytorch"},
    ),
    Suite("linear_operator", "0.6.1", ["test"], one_in=5),
    Suite(
        "peft",
        "0.22.0",
        ["tests/test_custom_models.py"],
        6,
        "src",
        ("transformers", "accelerate", "datasets", "diffusers"),
    ),
]


def _fetched(suite, folder):
    source, pip = folder / f"{suite.package}-{suite.version}", [sys.executable, "-m", "pip", "--quiet"]
    if not source.exists():
        wanted = ["--no-deps", "--no-binary", suite.package, f"{suite.package}=={suite.version}"]
        subprocess.run([*pip, "download", "--dest", folder, *wanted], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        for tests in (source / each for each in suite.tests if each.endswith(".py")):
            tests.with_name("__init__.py").touch()  # PEFT's source package lacks it
    if suite.needs:
        subprocess.run([*pip, "install", *suite.needs], check=True)
    return source


def _outcomes(suite, source, name, *options):
    """By test: "passed", "failure", "error" or "skipped", and the message."""
    paths = os.pathsep.join(map(str, [source / suite.source, Path(__file__).parents[1]]))
    environment = {**os.environ, **suite.variables, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "unchanged.seeding", "-o", "addopts=", f"--junitxml={name}.xml"]
    with (source / f"{name}.log").open("w") as log:
        arguments = [f"--one-in={suite.one_in}", "--tb=short", *options, *suite.tests]
        subprocess.run([*command, *arguments], cwd=source, env=environment, stdout=log, stderr=log)
    return {
        f"{case.get('classname')}.{case.get('name')}": next(
            ((each.tag, each.get("message", "")) for each in case if each.tag != "properties"), ("passed", "")
        )
        for case in ElementTree.parse(source / f"{name}.xml").iter("testcase")
    }


def changes(suite, folder):
    """The plain run's outcomes, and the checked run's where they differ."""
    source = _fetched(suite, folder)
    plain, checked = _outcomes(suite, source, "plain"), _outcomes(suite, source, "checked", "--ulprit")
    missing = "missing", ""
    plain = {name: each for name, each in plain.items() if checked.get(name) != ("skipped", "slow")}
    return plain, {
        name: checked.get(name, missing) for name in plain if checked.get(name, missing)[0] != plain[name][0]
    }
