"""The tests with the marker `gpu`, each as a case."""

from functools import partial
from importlib.util import find_spec

from kit.privacy import CLONE
from kit.states import Skip

# Without the project's own options, which need pytest-xdist, and without the plug-ins that the machine may have.
OPTIONS = ["-m", "gpu", "-o", "addopts=", "--import-mode=importlib", "--disable-warnings", "--tb=short"]
OPTIONS += [f"-pno:{each}" for each in ("cacheprovider", "faulthandler")] + ["-qq", "--capture=sys"]


class _Listener:
    def __init__(self):
        self.tests, self.failures, self.skips, self.passes = [], [], [], 0

    def pytest_collection_finish(self, session):
        self.tests = [each.nodeid.partition("::")[2] for each in session.items]

    def pytest_collectreport(self, report):
        self.failures += [report.longreprtext] * report.failed
        if report.skipped:
            is_a_skip = isinstance(report.longrepr, tuple)
            self.skips.append(report.longrepr[2].removeprefix("Skipped: ") if is_a_skip else "it is expected to fail")

    def pytest_runtest_logreport(self, report):
        self.pytest_collectreport(report)
        self.passes += report.when == "call" and report.passed


def _pytest(*arguments):
    import pytest

    listener = _Listener()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        code = pytest.main([*OPTIONS, *arguments], [listener])
    if code != pytest.ExitCode.NO_TESTS_COLLECTED and not (listener.failures or listener.skips or listener.tests):
        listener.failures.append(f"pytest found no test, and ended with {code!r}")
    return listener


def _result(heard):
    if not heard.failures and not heard.passes:
        raise Skip(heard.skips[0])
    return {"problems": ["the test failed"] * bool(heard.failures), "failures": heard.failures}


def _ran(test):
    return _result(_pytest(test))


def cases(bench, folder=CLONE / "tests"):
    """Only files that name the marker are loaded, since others need packages that this machine may lack."""
    if not find_spec("pytest"):
        raise Skip("pytest is not installed")
    if bench.device.type != "cuda" and not bench.is_small:
        raise Skip("they need a CUDA or ROCm device")
    found = {}
    marked = (each for each in folder.rglob("test_*.py") if "pytest.mark.gpu" in each.read_text())
    for file in sorted(marked, key=lambda each: (len(each.parts), each)):  # the general ones first
        heard = _pytest("--collect-only", str(file))
        found |= {f"{file.name}::{test}": partial(_ran, f"{file}::{test}") for test in heard.tests}
        found |= {file.name: partial(_result, heard)} if heard.failures or heard.skips else {}
    return found
