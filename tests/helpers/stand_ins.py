"""Sound kernels for the simulated device, for ops that the CPU lacks. They work in float32 and round once."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten
FLOAT8 = torch.float8_e4m3fn


def wide(*tensors):
    return [each if each is None else each.float() for each in tensors]


def linear_backward(op, x, g, weight, wanted):
    (x, g, weight), dtype = wide(x, g, weight), x.dtype
    rows = g.reshape(-1, g.shape[-1])
    return tuple(each.to(dtype) for each in (g @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)))


def with_out_dtype(op, *args, **options):
    return op.overloadpacket(*wide(*args[:-1]), **options).to(args[-1])


def rms_norm_backward(op, g, x, shape, rstd, weight, wanted):
    (g, x, weight), dtype = wide(g, x, weight), x.dtype
    unit, scaled = x * rstd, g * weight
    of_input = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return of_input.to(dtype), (g * unit).flatten(0, -2).sum(0).to(dtype)


def _columns(*statistics):
    return [each.float().view(-1, 1) for each in statistics]


def batch_norm_stats(op, x, eps):
    variance, mean = torch.var_mean(x.float(), (0, 2), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(op, x, weight, bias, mean, rstd, eps):
    weight, bias, mean, rstd = _columns(weight, bias, mean, rstd)
    return ((x - mean) * rstd * weight + bias).to(x.dtype)


def batch_norm_backward_reduce(op, g, x, mean, rstd, *_):
    shift, projection = g.float().sum((0, 2)), (g * (x - mean[:, None])).sum((0, 2))
    return shift, projection, projection * rstd, shift.clone()


def batch_norm_backward_elemt(op, g, x, mean, rstd, weight, shift, projection, counts):
    mean, rstd, weight, shift, projection = _columns(
        mean, rstd, weight, shift / counts.sum(), projection / counts.sum()
    )
    return ((g - shift - (x - mean) * rstd * rstd * projection) * rstd * weight).to(x.dtype)


def lstm_cell(op, from_input, from_hidden, c, input_bias, hidden_bias):
    i, f, g, o = sum(wide(from_input, from_hidden, input_bias, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_c = f * c + i * g
    return tuple(each.to(c.dtype) for each in (o * new_c.tanh(), new_c, torch.cat([i, f, g, o], 1)))


def lstm_cell_backward(op, dh, dc, c, new_c, workspace, has_bias):
    (i, f, g, o), squashed, dtype = workspace.float().chunk(4, 1), new_c.float().tanh(), c.dtype
    dc = dh * o * (1 - squashed**2) + dc
    gates = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
    gates = torch.cat(gates, 1).to(dtype)
    return gates, (dc * f).to(dtype), gates.sum(0)  # CUDA adds up the gradients that it has stored


def gru_cell_backward(op, dh, workspace, has_bias):
    r, z, n, h, hidden_n = workspace.float().chunk(5, 1)
    dn = dh * (1 - z) * (1 - n * n)
    shared = [dn * hidden_n * r * (1 - r), dh * (h - n) * z * (1 - z)]
    gates = [torch.cat([*shared, last], 1).to(dh.dtype) for last in (dn, dn * r)]
    return *gates, (dh * z).to(dh.dtype), *(each.sum(0) for each in gates)


def cudnn_lstm(op, x, weights, _, buffer, h, c, cell, size, projection, layers, batch_first, *rest):
    with torch.no_grad():
        results = torch.lstm(x, (h, c), weights, True, layers, 0.0, False, False, batch_first)
    return *(each.contiguous() for each in results), torch.empty(0), torch.empty(0)


def tensor_core(a, b, block=32, fraction_bits=13):
    """a·b as Hopper adds float8 products: each block's terms and the running sum are cut at the largest one's bits."""
    a, b, total = a.double(), b.double(), torch.zeros(len(a), b.shape[1], dtype=torch.float64)

    def cut(values, exponents):
        step = torch.exp2(exponents - 1.0 - fraction_bits)
        return (values / step).trunc() * step

    for start in range(0, a.shape[1], block):
        terms = torch.cat([a[:, start : start + block, None] * b[start : start + block], total[:, None]], 1)
        total = cut(terms, terms.abs().amax(1, keepdim=True).frexp().exponent).sum(1)
        total = cut(total, total.frexp().exponent)
    return total.float()


def exact_product(a, b):
    return (a.double() @ b.double()).float()


def scaled_product(a, b, rows, columns, bias=None, multiply=exact_product):
    """The scales are by row and block, and by column and block."""
    if FLOAT8 not in (a.dtype, b.dtype):
        raise RuntimeError("the factors have to be float8")
    length = a.shape[1] // rows.shape[1]
    blocks = zip(a.split(length, 1), b.split(length), rows.float().T, columns.float().T, strict=True)
    result = sum(multiply(left, right) * row[:, None] * column for left, right, row, column in blocks)
    return result if bias is None else result + bias


def swizzled(scales):
    """cuBLAS's layout of block scales, element by element."""
    (lines, blocks), across = scales.shape, -(-scales.shape[1] // 4)
    line, block = torch.meshgrid(torch.arange(lines), torch.arange(blocks), indexing="ij")
    at = (line // 128 * across + block // 4) * 512 + line % 32 * 16 + line % 128 // 32 * 4 + block % 4
    flat = torch.zeros(-(-lines // 128) * across * 512, dtype=torch.uint8)
    flat[at] = scales.view(torch.uint8)
    return flat.view(scales.dtype)


def grouped_product(a, b, rows, columns, ends, multiply=exact_product):
    """With a scale for each row and column, in the shapes that `_scaled_grouped_mm` takes."""
    if ends is None:
        return torch.stack([multiply(a[at], b[at]) * rows[at, :, None] * columns[at] for at in range(len(a))])
    spans = list(enumerate(map(slice, [0, *ends.tolist()], ends.tolist())))
    if a.ndim == b.ndim:
        rows, columns = rows.view(len(ends), -1, 1), columns.view(len(ends), -1)
        return torch.stack([multiply(a[:, span], b[span]) * rows[at] * columns[at] for at, span in spans])
    if a.ndim == 2:
        return torch.cat([multiply(a[span], b[at]) * rows[span, None] * columns[at] for at, span in spans])
    return torch.cat([multiply(a[at], b[:, span]) * rows[at, :, None] * columns[span] for at, span in spans], 1)


def direct_convolution(op, x, weight, *rest):
    """For the schemas that have padding, stride, dilation and groups in this order, maybe after a bias."""
    bias, (padding, stride, dilation, groups, *_) = (None, rest) if isinstance(rest[0], list) else (rest[0], rest[1:])
    return F.conv2d(*wide(x, weight, bias), stride, padding, dilation, groups).to(x.dtype)


def transposed_convolution(op, x, weight, padding, output_padding, stride, dilation, groups, *_):
    return F.conv_transpose2d(*wide(x, weight), None, stride, padding, output_padding, groups, dilation).to(x.dtype)


def convolution_add_relu(op, x, weight, z, alpha, bias, *geometry):
    return (F.conv2d(*wide(x, weight, bias), *geometry) + alpha * z.float()).relu().to(x.dtype)


def depthwise_convolution(op, x, weight, kernel, bias, *geometry):
    return F.conv2d(*wide(x, weight, bias), *geometry, x.shape[1]).to(x.dtype)


def mps_convolution_backward(op, x, g, weight, padding, stride, dilation, groups, wanted):
    geometry = stride, padding, dilation, False, [0, 0], groups
    return tuple(
        each.to(x.dtype) for each in aten.convolution_backward(*wide(g, x, weight), [len(weight)], *geometry, wanted)
    )
