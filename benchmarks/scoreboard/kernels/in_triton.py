"""Triton kernels. Its interpreter cannot compute in bfloat16, so they run in float32 and float16."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from scoreboard.kernels import catalogue
from scoreboard.kernels.catalogue import kernel

DTYPES = (torch.float32, torch.float16)


@triton.jit
def _swiglu(gate, up, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g, u = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count).to(tl.float32)
    tl.store(out + at, g / (1 + tl.exp(-g)) * u, at < count)


@kernel(lambda gate, up: F.silu(gate) * up, [(5, 333)] * 2, ["grid rounded down", "swapped arguments"], DTYPES)
def swiglu(gate, up, mistake):
    out, count = torch.empty_like(gate), gate.numel()
    grid = count // 256 if mistake == "grid rounded down" else triton.cdiv(count, 256)
    _swiglu[(grid,)](*((up, gate) if mistake == "swapped arguments" else (gate, up)), out, count, 256)
    return out


@triton.jit
def _softmax(x, out, stride, columns, other, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + at, at < columns, other).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(out + row * columns + at, weights / tl.sum(weights, 0), at < columns)


@kernel(catalogue.softmax, [(6, 1020)], ["tail mask", "wrong stride"], DTYPES)
def softmax(x, mistake):
    out, other = torch.empty_like(x), 0.0 if mistake == "tail mask" else float("-inf")
    _softmax[(len(x),)](x, out, x.stride(0) - (mistake == "wrong stride"), x.shape[1], other, 1024)
    return out


@triton.jit
def _layer_norm(x, weight, bias, out, columns, epsilon, divisor, MASKS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0) * columns + at, at < columns
    values = tl.load(x + row, inside, 0.0).to(tl.float32)
    centred = values - tl.sum(values, 0) / columns
    if MASKS:
        centred = tl.where(inside, centred, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, 0) / divisor + epsilon)
    tl.store(out + row, scaled * tl.load(weight + at, inside).to(tl.float32) + tl.load(bias + at, inside), inside)


@kernel(catalogue.layer_norm, [(6, 50), (50,), (50,)], ["lost epsilon", "tail mask", "unbiased variance"], DTYPES)
def layer_norm(x, weight, bias, mistake):
    out, columns, epsilon = torch.empty_like(x), x.shape[1], 1e-5 * (mistake != "lost epsilon")
    divisor = columns - (mistake == "unbiased variance")
    _layer_norm[(len(x),)](x, weight, bias, out, columns, epsilon, divisor, mistake != "tail mask", 64)
    return out


@triton.jit
def _matmul(a, b, out, M, N, K, limit, stride, NARROW: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows * K + inner[None, :], (rows < M) & (inner[None, :] < limit), 0.0)
        right = tl.load(b + inner[:, None] * stride + columns, (inner[:, None] < limit) & (columns < N), 0.0)
        total += tl.dot(left, right, input_precision="ieee")
        if NARROW:
            total = total.to(tl.float16).to(tl.float32)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


@kernel(torch.mm, [(30, 500), (500, 30)], ["tail mask", "wrong stride", "narrow accumulator"], DTYPES)
def matmul(a, b, mistake):
    (M, K), N = a.shape, b.shape[1]
    out, limit, stride = a.new_empty(M, N), K + (mistake == "tail mask"), N - (mistake == "wrong stride")
    _matmul[(triton.cdiv(M, 32),)](a, b, out, M, N, K, limit, stride, mistake == "narrow accumulator", 16)
    return out


@triton.jit
def _attention(q, k, v, out, length, scale, shift, RESCALES: tl.constexpr, D: tl.constexpr):
    rows, dims = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + rows * D + dims, rows < length, 0.0)
    peak, total = tl.full((32, 1), float("-inf"), tl.float32), tl.zeros((32, 1), tl.float32)
    result = tl.zeros((32, D), tl.float32)
    for start in range(0, length, 32):
        keys = start + tl.arange(0, 32)
        at, inside = keys[:, None] * D + dims, keys[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + at, inside, 0.0)), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] <= rows + shift, scores, float("-inf"))
        new = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights, rescale = tl.exp(scores - new), tl.exp(peak - new)
        total, peak = total * rescale + tl.sum(weights, 1)[:, None], new
        if RESCALES:
            result *= rescale
        result += tl.dot(weights.to(queries.dtype), tl.load(v + at, inside, 0.0), input_precision="ieee")
    tl.store(out + rows * D + dims, result / total, rows < length)


@kernel(catalogue.causal_attention, [(60, 32)] * 3, ["missing rescale", "mask off by one", "scale off by 5%"], DTYPES)
def flash_attention(q, k, v, mistake):
    out, (length, width) = torch.empty_like(q), q.shape
    scale, shift = width**-0.5 * (1.05 if mistake == "scale off by 5%" else 1), int(mistake == "mask off by one")
    _attention[(triton.cdiv(length, 32),)](q, k, v, out, length, scale, shift, mistake != "missing rescale", width)
    return out
