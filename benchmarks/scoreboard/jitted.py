"""A jitted training step in plain JAX: a small transformer with Adam, whose state is donated."""

import jax
import jax.numpy as jnp
import numpy as np

WORDS, HEADS = 512, 4


def _normed(x):
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def _loss(weights, tokens):
    x = weights["words"][tokens[:, :-1]]
    for layer in weights["layers"]:
        q, k, v = (each.reshape(*x.shape[:2], HEADS, -1) for each in jnp.split(_normed(x) @ layer["qkv"], 3, -1))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(_normed(x) @ layer["up"]) @ layer["down"]
    return -jnp.take_along_axis(jax.nn.log_softmax(_normed(x) @ weights["words"].T), tokens[:, 1:, None], -1).mean()


def _update(state, tokens):
    weights, means, squares = state
    loss, gradients = jax.value_and_grad(_loss)(weights, tokens)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, squares, gradients)
    weights = jax.tree.map(lambda w, m, s: w - 1e-4 * m / (jnp.sqrt(s) + 1e-8), weights, means, squares)
    return (weights, means, squares), loss


def training(width, batch, length):
    draws, update = np.random.default_rng(0), jax.jit(_update, donate_argnums=0)

    def matrix(rows, columns):
        return jnp.asarray(draws.standard_normal((rows, columns), np.float32) / 20)

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    layers = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(2)]
    weights = {"words": matrix(WORDS, width), "layers": layers}
    state = [(weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))]

    def step():
        state[0], loss = update(state[0], draws.integers(WORDS, size=(batch, length + 1), dtype=np.int32))
        loss.block_until_ready()

    return step
