"""OpenCL kernels, for PoCL or any other device. Each mistake is a macro."""

from functools import cache

import numpy as np
import pyopencl as cl
import torch

from scoreboard.kernels import catalogue
from scoreboard.kernels.catalogue import kernel

DTYPES = (torch.float32, torch.float16)
SOURCE = """
#if HALF
#define T half
#define GET(p, i) vload_half(i, p)
#define PUT(p, i, v) vstore_half(v, i, p)
#else
#define T float
#define GET(p, i) p[i]
#define PUT(p, i, v) p[i] = v
#endif

float narrowed(float x) { ushort bits; vstore_half(x, 0, (half *)&bits); return vload_half(0, (half *)&bits); }

float row_total(global const T *x, int n, int squares, local float *partial) {
    int lane = get_local_id(0);
    float total = 0;
    for (int at = lane; at < (MISTAKE == 'L' ? n / 16 * 16 : n); at += 16) {
        float value = GET(x, get_group_id(0) * n + at);
        total += squares ? value * value : value;
        if (MISTAKE == 'N') total = narrowed(total);
    }
    partial[lane] = total;
    for (int step = 8; step > 0; step /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < step) partial[lane] += partial[lane + step];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return partial[0];
}

kernel void row_sum(global const T *x, global T *out, int n) {
    local float partial[16];
    float total = row_total(x, n, 0, partial);
    if (get_local_id(0) == 0) PUT(out, get_group_id(0), total);
}

kernel void rms_norm(global const T *x, global const T *weight, global T *out, int n) {
    local float partial[16];
    float scale = rsqrt(row_total(x, n, 1, partial) / n + (MISTAKE == 'E' ? 0 : 1e-5f));
    for (int at = get_local_id(0), row = get_group_id(0) * n; at < n; at += 16)
        PUT(out, row + at, GET(x, row + at) * scale * GET(weight, MISTAKE == 'S' ? at / 2 * 2 : at));
}
"""
LETTERS = {None: "-", "lost tail": "L", "narrow accumulator": "N", "lost epsilon": "E", "wrong stride": "S"}


@cache
def _queue():
    return cl.CommandQueue(cl.create_some_context(interactive=False))


@cache
def _built(name, is_half, mistake):
    macros = f"#define HALF {int(is_half)}\n#define MISTAKE '{LETTERS[mistake]}'\n"
    return cl.Kernel(cl.Program(_queue().context, macros + SOURCE).build(), name)


def _launch(name, mistake, inputs, shape):
    out, (rows, columns) = np.zeros(shape, inputs[0].numpy().dtype), inputs[0].shape
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(_queue().context, flags, hostbuf=np.ascontiguousarray(each)) for each in (*inputs, out)]
    _built(name, out.itemsize == 2, mistake)(_queue(), (rows * 16,), (16,), *buffers, np.int32(columns))
    cl.enqueue_copy(_queue(), out, buffers[-1])
    return torch.from_numpy(out)


@kernel(lambda x: x.sum(1), [(24, 8195)], ["lost tail", "narrow accumulator"], DTYPES)
def row_sum(x, mistake):
    return _launch("row_sum", mistake, [x], len(x))


@kernel(catalogue.rms_norm, [(8, 200), (200,)], ["lost tail", "lost epsilon", "wrong stride"], DTYPES)
def rms_norm(x, weight, mistake):
    return _launch("rms_norm", mistake, [x, weight], x.shape)
