"""`run --trace --shadow` and `diff`, on whole programs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from running import ULPRIT, headline, report_in, run, write

SAMPLE = Path(__file__).parents[2] / "samples" / "shadow-format-1"

MODEL = """
import sys, torch, torch.nn.functional as F
from torch import nn
way = sys.argv[1].split(",")

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)
        self.norm = nn.LayerNorm(16, eps=1e-6 if "eps" in way else 1e-5)

    def forward(self, x):
        h = self.up(x)
        h = h * (1 + torch.erf(h * 0.5**0.5)) / 2 if "steps" in way else F.gelu(h)
        return self.norm(x + self.down(h))

torch.manual_seed(0)
model, x = nn.Sequential(Block(), Block()), torch.randn(5, 16)
if "weight" in way:
    model[1].up.weight.data[3, 4] += 0.25
if "half" in way:
    model, x = model.bfloat16(), x.bfloat16()
if "compiled" in way:
    model = torch.compile(model, backend="aot_eager")
with torch.no_grad():
    y = model(x)
y = y.flip(0) if "flipped" in way else y
print(y.tolist(), y.float().square().sum().item(), torch.rand(1).item())
if "more" in way:
    print(y.float().tanh()[:3])
"""

DATA = """
import sys, numpy as np
draws = np.random.default_rng(0)
x, w = (draws.standard_normal(shape).astype("f4") / 2 for shape in [(6, 8), (3, 8, 8)])
"""
IN_PYTORCH = """
import torch
x = torch.from_numpy(x)
for each in torch.from_numpy(w):
    x = torch.nn.functional.gelu(x @ each).softmax(-1) * 4
np.save("y.npy", x.numpy())
"""
IN_JAX = """
import jax
def layer(x, each):
    return jax.nn.softmax(jax.nn.gelu(x @ each, approximate=sys.argv[1] == "tanh")) * 4, None
np.save("y.npy", np.asarray(jax.jit(lambda x, w: jax.lax.scan(layer, x, w)[0])(x, w)))
"""


def shadowed(folder, out, source, *args):
    result = run(folder, "--trace", "--shadow", "--out", out, write(folder, source), *args)
    assert result.returncode == 0, result.stderr
    (folder / "program.py").unlink()  # as on another machine
    return result


def diff(folder, *runs):
    return subprocess.run([*ULPRIT, "diff", *map(str, runs)], cwd=folder, capture_output=True, text=True, timeout=300)


def bugs_in(folder):
    return [each for each in report_in(folder)["findings"] if each["verdict"] == "bug"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    shadowed(folder := tmp_path_factory.mktemp("original"), "B", MODEL, "plain")
    return folder / "B"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["steps,half", "compiled", "more"])
def test_a_sound_rewrite_is_the_same_function_and_keeps_its_results(tmp_path, original, way):
    printed = shadowed(tmp_path, "A", MODEL, way).stdout
    plain = subprocess.run([ULPRIT[0], write(tmp_path, MODEL), way], cwd=tmp_path, capture_output=True, text=True)
    result = diff(tmp_path, "A", original)
    assert printed == plain.stdout and result.returncode == 0 and "the same function" in headline(result), result.stderr
    assert ("1 result that only the candidate has" in headline(result)) == (way == "more")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "kind", "words"),
    [
        ("eps,half,steps", "different-formula", "eps is 1e-6 here, 1e-5 there"),
        ("eps,compiled", "different-formula", "eps is 1e-6 here, 1e-5 there"),
        ("weight,half", "different-data", "1.up.weight differs in 1 of 384 elements"),
        ("flipped", "different-formula", "another order"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, original, way, kind, words):
    shadowed(tmp_path, "A", MODEL, way)
    result = diff(tmp_path, "A", original)
    [bug] = bugs_in(tmp_path)
    assert result.returncode == 1 and bug["kind"] == kind and words in bug["summary"], result.stderr
    assert bug["where"]["code"] == MODEL.splitlines()[bug["where"]["line"] - 1].strip()


@pytest.mark.slow
@pytest.mark.parametrize("gelu", ["erf", "tanh"])
def test_a_port_to_jax(tmp_path, gelu):
    pytest.importorskip("jax")
    shadowed(tmp_path, "A", DATA + IN_JAX, gelu)
    shadowed(tmp_path, "B", DATA + IN_PYTORCH)
    result = diff(tmp_path, "A", "B")
    assert result.returncode == (gelu == "tanh"), result.stderr
    assert [each["summary"] for each in bugs_in(tmp_path)] == ["the activation is tanh GELU here, erf GELU there"] * (
        gelu == "tanh"
    )


@pytest.mark.slow
def test_programs_with_nothing_in_common_get_no_verdict(tmp_path, original):
    shadowed(tmp_path, "A", DATA + IN_PYTORCH)
    result = diff(tmp_path, "A", original)
    assert result.returncode == 2 and "no verdict" in headline(result), result.stderr


@pytest.mark.slow
def test_a_failure_of_the_shadow_leaves_the_program_alone(tmp_path):
    source = """
        import torch
        from ulprit.frontends.stored.log import Shadow
        Shadow.keep = None
        print((torch.rand(3) * 0 + 2).sum().item())
    """
    result = run(tmp_path, "--trace", "--shadow", write(tmp_path, source))
    assert result.stdout == "6.0\n" and "no shadow is stored" in result.stderr
    assert not list((tmp_path / "ulprit-report").glob("shadow.*"))


def test_a_shadow_needs_a_trace(tmp_path):
    result = run(tmp_path, "--shadow", write(tmp_path, ""))
    assert result.returncode == 2 and "Add --trace" in result.stderr


def test_the_stored_sample_opens(tmp_path):
    result = diff(tmp_path, SAMPLE / "A", SAMPLE / "B")
    assert result.returncode == 1 and "eps is 1e-6 here, 1e-5 there" in headline(result), result.stderr


def test_with_one_shadow_the_traces_are_compared(tmp_path):
    shutil.copytree(SAMPLE / "A", tmp_path / "A", ignore=shutil.ignore_patterns("shadow.*"))
    assert "A has no shadow" in diff(tmp_path, "A", SAMPLE / "B").stderr


def newer(data):
    first, _, rest = data.partition(b"\n")
    return json.dumps({**json.loads(first), "shadow": 99}).encode() + b"\n" + rest


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("shadow.bin", lambda data: data[:-9], "is damaged"),
        ("shadow.jsonl", lambda data: data[:-99], "is damaged"),
        ("shadow.jsonl", newer, "needs a newer ulprit"),
    ],
)
def test_damage_is_named(tmp_path, name, change, words):
    file = Path(shutil.copytree(SAMPLE / "A", tmp_path / "A")) / name
    file.write_bytes(change(file.read_bytes()))
    result = diff(tmp_path, "A", SAMPLE / "B")
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr


def test_only_ops_with_a_rule_are_run():
    from ulprit.errors import NoJudgement
    from ulprit.frontends.torch.shadow.calls import nodes_of_a_call

    with pytest.raises(NoJudgement, match="from_file"):
        nodes_of_a_call(["aten.from_file.default", ["a"], {}, None])


BATCHES = """
import sys, numpy as np, torch
way, layer = sys.argv[1], (torch.manual_seed(0), torch.nn.Linear(8, 8).requires_grad_(False))[1]
batches, held = np.random.default_rng(0).standard_normal((3, 4, 8)).astype("f4"), torch.zeros(4, 8)
for at in [1, 0, 2] if way == "swapped" else range(3):
    if way == "refilled":
        held.numpy()[:] = batches[at]
    print(layer(held if way == "refilled" else torch.from_numpy(batches[at * (way != "stale")])))
"""


@pytest.mark.slow
def test_a_printed_part_hides_no_mistake_in_the_rest(tmp_path):
    source = "import sys, torch\ny = torch.arange(8.0) * torch.from_numpy(x[0]) * float(sys.argv[1])\nprint(y[:1])"
    shadowed(tmp_path, "A", DATA + source, 2)
    shadowed(tmp_path, "B", DATA + source, 3)
    assert "the constant is 2 here, 3 there" in headline(diff(tmp_path, "A", "B"))


@pytest.mark.slow
def test_results_are_paired_one_to_one_and_in_their_order(tmp_path):
    shadowed(tmp_path, "B", BATCHES, "plain")
    for way, code in {"refilled": 0, "stale": 1, "swapped": 2}.items():
        shadowed(tmp_path, "A", BATCHES, way)
        result = diff(tmp_path, "A", "B")
        assert result.returncode == code, result.stderr
