"""Triton kernels of the usual kinds. `FAULT` plants a simulated mistake in one."""

import os

import numpy as np
import torch
import triton
import triton.language as tl

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def with_slack(values):
    """A storage of just this size with spare memory behind it, so that the test survives a planted overrun."""
    if DEVICE != "cpu":
        return values.clone()  # the allocator rounds up to 512 bytes
    memory = np.zeros(values.numel() + 1024, values.numpy().dtype)
    return torch.from_numpy(memory[: values.numel()]).view(values.shape).copy_(values)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr = 128, FAULT: tl.constexpr = None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, at < n) + tl.load(y + at, at < n)
    if FAULT == "no mask":
        tl.store(out + at, total + 1)
    else:
        tl.store(out + at, total, at < n)
    if FAULT == "writes its input":
        tl.store(y + at, total, at == 3)


def added(x, y, out=None, **options):
    out = torch.empty_like(x) if out is None else out
    add[(triton.cdiv(x.numel(), 128),)](x, y, out, x.numel(), **options)
    return out


@triton.jit
def softmax(x, out, stride, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = None):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    if FAULT == "no mask on the load":
        scores = tl.load(x + row * n + at)
    elif FAULT == "padded with zeros":
        scores = tl.load(x + row * n + at, at < n, 0.0).to(tl.float32)
    else:
        scores = tl.load(x + row * n + at, at < n, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    tl.store(out + row * stride + at, weights / tl.sum(weights, 0), at < n + BLOCK * (FAULT == "no mask"))


def softmaxed(x, out=None, **options):
    out = torch.empty_like(x) if out is None else out
    softmax[(len(x),)](x, out, out.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]), **options)
    return out


@triton.jit
def norm(x, weight, out, mean, rstd, n, eps, BLOCK: tl.constexpr, FAULT: tl.constexpr = None):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + at, at < n, 0.0).to(tl.float32)
    centre = tl.sum(values, 0) / n
    centred = tl.where(at < n, values - centre, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, 0) / (n - (FAULT == "unbiased")) + eps)
    tl.store(mean + row, centre)
    tl.store(rstd + row, scale)
    tl.store(out + row * n + at, centred * scale * tl.load(weight + at, at < n), at < n)


@triton.jit
def norm_backward(above, x, weight, mean, rstd, dx, dw, lock, n, BLOCK: tl.constexpr, HOW: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    g, scale = tl.load(above + row * n + at, at < n, 0.0), tl.load(rstd + row)
    unit = tl.where(at < n, (tl.load(x + row * n + at, at < n, 0.0) - tl.load(mean + row)) * scale, 0.0)
    wg = g * tl.load(weight + at, at < n, 0.0)
    tl.store(dx + row * n + at, (wg - unit * tl.sum(unit * wg, 0) / n - tl.sum(wg, 0) / n) * scale, at < n)
    if HOW == "atomics":
        tl.atomic_add(dw + at, g * unit, at < n)
    else:
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(dw + at, tl.load(dw + at, at < n) + g * unit, at < n)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, how="atomics", new=torch.zeros_like, fault=None):
        out, mean, rstd, n = torch.empty_like(x), x.new_empty(len(x)), x.new_empty(len(x)), x.shape[1]
        norm[(len(x),)](x, weight, out, mean, rstd, n, 1e-5, triton.next_power_of_2(n), fault)
        ctx.save_for_backward(x, weight, mean, rstd)
        ctx.how, ctx.new = how, new
        return out

    @staticmethod
    def backward(ctx, above):
        x, weight, mean, rstd = ctx.saved_tensors
        dx, dw, lock, n = torch.empty_like(x), ctx.new(weight), x.new_zeros(1, dtype=torch.int32), x.shape[1]
        block = triton.next_power_of_2(n)
        norm_backward[(len(x),)](above.contiguous(), x, weight, mean, rstd, dx, dw, lock, n, block, ctx.how)
        return dx, dw, None, None, None


def norm_reference(x, weight, out, mean, rstd, eps):
    mean.copy_(x.mean(-1))
    rstd.copy_(torch.rsqrt(x.var(-1, correction=0) + eps))
    out.copy_((x - mean[:, None]) * rstd[:, None] * weight)


def norm_backward_reference(above, x, weight, mean, rstd, dx, dw):
    unit, wg = (x - mean[:, None]) * rstd[:, None], above * weight
    dx.copy_((wg - unit * (unit * wg).mean(-1, keepdim=True) - wg.mean(-1, keepdim=True)) * rstd[:, None])
    dw += (above * unit).sum(0)


@triton.jit
def matmul(a, b, out, M, N, K: tl.constexpr, BLOCK: tl.constexpr = 32, FAULT: tl.constexpr = None):
    rows, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        is_term = inner < K - (FAULT == "loses a term")
        left = tl.load(a + rows[:, None] % M * K + inner[None, :], is_term[None, :], 0.0)
        right = tl.load(b + inner[:, None] * N + columns[None, :] % N, is_term[:, None], 0.0)
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(out + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def multiplied(a, b, **options):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    matmul[(triton.cdiv(m, 32), triton.cdiv(n, 32))](a, b, out, m, n, k, **options)
    return out


@triton.jit
def dropout(x, out, n, p, seed, BLOCK: tl.constexpr = 128):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.where(tl.rand(seed, at) > p, tl.load(x + at, at < n) / (1 - p), 0.0), at < n)


def dropped(x):
    out = torch.empty_like(x)
    dropout[(triton.cdiv(len(x), 128),)](x, out, len(x), 0.3, int(torch.randint(2**31 - 1, ())))
    return out


@triton.jit
def cross_entropy(logits, targets, loss, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = None):
    """It leaves the gradient in place of the logits."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    scores, target = tl.load(logits + row * n + at, at < n, -float("inf")), tl.load(targets + row)
    top = tl.max(scores, 0)
    total = top + tl.log(tl.sum(tl.exp(scores - top), 0))
    tl.store(loss + row, total - tl.sum(tl.where(at == target, scores, 0.0), 0))
    hit = tl.where(at == target, 0.999 if FAULT == "smoothed" else 1.0, 0.0)
    tl.store(logits + row * n + at, tl.exp(scores - total) - hit, at < n)


def entropy_of(logits, **options):
    rows, n = logits.shape
    loss, targets = logits.new_empty(rows), torch.randint(n, (rows,)).to(DEVICE)
    cross_entropy[(rows,)](logits, targets, loss, n, triton.next_power_of_2(n), **options)
    return loss


def cross_entropy_reference(logits, targets, loss, n):
    loss.copy_(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    logits.copy_(logits.softmax(-1) - (torch.arange(n) == targets[:, None]).to(logits.dtype))


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0.0), 0))


@triton.jit
def shift(x, n, BLOCK: tl.constexpr = 64):
    """A race: one program reads what its neighbour writes."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at + 1, at + 1 < n), at + 1 < n)


@triton.jit
def scatter(x, index, out):
    tl.store(out + tl.load(index + tl.program_id(0)), tl.load(x + tl.program_id(0)))


@triton.jit
def compact(x, count, out):
    value = tl.load(x + tl.program_id(0))
    if value > 0:
        tl.store(out + tl.atomic_add(count, 1), value)


@triton.jit
def increment(x, n, BLOCK: tl.constexpr = 128):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)
