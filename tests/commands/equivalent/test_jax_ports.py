import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from ported import compared, found
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 24), nn.Linear(24, 12)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def pair(dtype, eps=1e-5, approximate=False):
    """The port scans over stacked, transposed weights."""
    torch.manual_seed(0)
    reference = nn.Sequential(Block(), Block()).to(getattr(torch, dtype))
    named = [dict(each.named_parameters()) for each in reference]
    params = {
        name: jnp.stack([jnp.asarray(e[name].detach().float().numpy().T, dtype) for e in named]) for name in named[0]
    }

    def block(x, own):
        with jax.named_scope("norm"):
            wide = x.astype(jnp.float32)
            normed = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + eps)
        hidden = (normed.astype(dtype) * own["norm.weight"] + own["norm.bias"]) @ own["up.weight"] + own["up.bias"]
        return x + jax.nn.gelu(hidden, approximate) @ own["down.weight"] + own["down.bias"], None

    return (lambda x: jax.lax.scan(block, x, params)[0]), reference, torch.randn(8, 12).to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_port_passes(dtype):
    report = compared(*pair(dtype))
    assert report.verdict == "rounding" and not report.findings, str(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_eps_is_named_in_its_scope(dtype):
    report = compared(*pair(dtype, eps=1e-6))
    [(verdict, module, summary)] = found(report)
    assert (verdict, module) == ("bug", "scan.0.norm") and "1e-6 here, 1e-5 there" in summary
    assert "0.norm" in report.findings[0].counterpart.module


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jaxs_default_gelu_is_another_than_pytorchs(dtype):
    port, reference, x = pair(dtype, approximate=True)
    assert "erf GELU here, tanh GELU there" in found(compared(reference, port, x))[0][2]


def test_gradients_across_frameworks():
    layer = nn.Linear(6, 4)
    weight, bias = (jnp.asarray(each.detach().numpy()) for each in (layer.weight.T, layer.bias))
    x = jnp.linspace(-1, 1, 30).reshape(5, 6)
    sound = compared(lambda x: jnp.tanh(x @ weight + bias), lambda x: layer(x).tanh(), x, gradients=True)
    assert sound.verdict == "rounding" and "with 3 gradients" in str(sound), str(sound)
    stopped = compared(
        lambda x: jnp.tanh(x @ weight + jax.lax.stop_gradient(bias)), lambda x: layer(x).tanh(), x, gradients=True
    )
    assert stopped.verdict == "bug"


def test_loops_and_donated_arguments():
    x = jnp.linspace(1, 2, 8)
    looped = jax.jit(
        lambda x: jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, x))[1], donate_argnums=0
    )
    assert compared(looped, lambda x: x**4, x).verdict == "rounding" and not x.is_deleted()
    assert compared(looped, lambda x: x**5, x).verdict == "bug"


def test_a_difference_in_one_of_jaxs_own_functions_has_its_callers_line():
    [finding] = compared(lambda x: jax.nn.silu(x * 2), lambda x: F.gelu(x * 2), torch.randn(64)).findings
    assert "jax.nn.silu" in finding.where.code and "SiLU here" in finding.summary
