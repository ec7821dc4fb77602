"""JAX on its default device: training steps of a transformer block and of a convolutional network."""

from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np

from kit.checking import examined
from kit.parts.commands import probed
from kit.states import Skip

OLDEST = (0, 10)  # as in pyproject.toml
STEPS = 3  # chosen


def _transformer(jax, weights, x):
    heads = [(jax.nn.standardize(x) @ each).reshape(*x.shape[:2], 4, -1) for each in weights[:3]]
    x = x + jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
    x = x + jax.nn.gelu(jax.nn.standardize(x) @ weights[3]) @ weights[4]
    return -jax.nn.log_softmax(x.astype("float32"))[..., 0].mean()


def _convolutional(jax, weights, x):
    for each in weights:
        x = jax.numpy.tanh(jax.lax.conv(x, each, (1, 1), "SAME"))
    return (x.astype("float32") ** 2).mean()


def _training(bench, loss, dtype, precision="default"):
    import jax

    draws, width = np.random.default_rng(0), bench.sized(256, 16)
    shapes = [(width, width)] * 5, (2, width // 2, width)
    if loss is _convolutional:
        shapes = [(width // 4, width // 4, 3, 3)] * 2, (2, width // 4, width // 8, width // 8)
    first = [jax.numpy.asarray(draws.normal(0, np.prod(each[1:]) ** -0.5, each).astype(dtype)) for each in shapes[0]]
    batches = [jax.numpy.asarray(draws.normal(size=shapes[1]).astype(dtype)) for _ in range(STEPS)]

    @jax.jit
    def step(weights, x):
        value, gradients = jax.value_and_grad(partial(loss, jax))(weights, x)
        return value, [weight - 0.01 * each for weight, each in zip(weights, gradients, strict=True)]

    def program():
        weights, values = first, []
        with jax.default_matmul_precision(precision):
            for batch in batches:
                value, weights = step(weights, batch)
                values.append(value)
        return values + weights

    return program


def cases(bench):
    if not find_spec("jax"):
        raise Skip("JAX is not installed")
    if tuple(map(int, version("jax").split(".")[:2])) < OLDEST:
        raise Skip(f"JAX {version('jax')} is older than ulprit supports")
    import jax

    if (platform := jax.default_backend()) == "cpu" and not (bench.is_small or bench.device_name == "cpu"):
        raise Skip("JAX sees no accelerator")
    runs = {
        "transformer, float32": (_transformer, np.float32),
        "transformer, bfloat16": (_transformer, jax.numpy.bfloat16),
        "convolutions, float32": (_convolutional, np.float32),
        "transformer, highest precision": (_transformer, np.float32, "highest"),
    }
    found = {f"{name}, on {platform}": partial(examined, partial(_training, bench, *run)) for name, run in runs.items()}
    return {**found, f"probe of {platform}": partial(probed, "jax", [])}
