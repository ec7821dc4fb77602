import torch
import torch.nn.functional as F

from scoreboard.catalogue import FLOATS, Mechanism, fault, normal, uniform, variation
from ulprit.simulator import faults, variations

FLOAT32 = (torch.float32,)
SIXTEEN_BITS = (torch.bfloat16, torch.float16)


def backward(function, *inputs):
    result = function(*(each.requires_grad_() for each in inputs))
    torch.autograd.grad(result, inputs, normal(*result.shape, dtype=result.dtype))


def layer(dtype, fill=normal, channels=32):
    return F.conv2d(fill(2, channels, 12, 12, dtype=dtype), normal(8, channels, 3, 3, dtype=dtype), padding=1)


def _last_channel_lost_in_the_last_column(op, x, weight, bias, *settings):
    result = op(x, weight, bias, *settings)
    result[..., -1] = op(x[:, :-1], weight[:, :-1], bias, *settings)[..., -1]
    return result


def _is_plain(x, weight, bias, stride, padding, dilation, transposed, _, groups):
    return weight.shape[2:] == (3, 3) and bias is None and {*stride, *dilation, groups} == {1} and not transposed


@fault(Mechanism.WRONG_TAIL, lambda: {"convolution": _last_channel_lost_in_the_last_column})
def channel_lost_in_a_boundary_tile(dtype):
    layer(dtype, channels=256)


@fault(Mechanism.WRONG_FORMULA, lambda: {"convolution": faults.scaled(1.03)})
def convolution_scaled(dtype):
    layer(dtype)


@fault(Mechanism.FLIPPED_BIT, lambda: {"convolution": faults.now_and_then(faults.flipped_bit(1, 77), rate=0.05)})
def rare_flipped_bit_in_a_convolution(dtype):
    x, weight = normal(2, 8, 8, 8, dtype=dtype), normal(8, 8, 3, 3, dtype=dtype)
    for _ in range(45):
        F.conv2d(x, weight)


def _last_image_skipped_for_the_weight(op, g, x, *settings):
    of_input, _, of_bias = op(g, x, *settings)
    return of_input, op(g[:-1], x[:-1], *settings)[1], of_bias


@fault(Mechanism.WRONG_TAIL, lambda: {"convolution_backward": _last_image_skipped_for_the_weight})
def weight_gradient_lacks_an_image(dtype):
    backward(F.conv1d, normal(65, 4, 16, dtype=dtype), normal(4, 4, 3, dtype=dtype))


def _as_if_contiguous(x, *rest):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()), *rest


@fault(Mechanism.IGNORED_STRIDES, lambda: {"reflection_pad2d": faults.with_arguments(_as_if_contiguous)})
def channels_last_padded_as_contiguous(dtype):
    F.pad(normal(2, 6, 6, 3, dtype=dtype).permute(0, 3, 1, 2), (1, 1, 2, 2), "reflect")


def _indices_in_16_bits(op, *args):
    values, indices = op(*args)
    return values, indices % 2**16


@fault(Mechanism.WRAPPED_INDEX, lambda: {"max_pool2d_with_indices": _indices_in_16_bits}, FLOAT32)
def pooling_index_wraps(dtype):
    F.max_pool2d(normal(1, 1, 258, 258, dtype=dtype), 2)


@fault(Mechanism.WRONG_FORMULA, lambda: {"adaptive_max_pool2d": lambda op, x, size: op(x.nan_to_num(-9.0), size)})
def maximum_skips_nan(dtype):
    F.adaptive_max_pool2d(torch.randn(1, 2, 7, 7).index_fill(3, torch.tensor(2), torch.nan).to("sim", dtype), 3)


@fault(
    Mechanism.DROPPED_FLAG,
    lambda: {"avg_pool2d_backward": faults.with_arguments(lambda *args: (*args[:7], 25))},
)
def overhanging_window_divided_by_the_whole_kernel(dtype):
    backward(lambda x: F.avg_pool2d(x, 5, 2, ceil_mode=True), normal(1, 2, 12, 12, dtype=dtype))


def _running_sum_in_the_input_type(op, x, size):
    total = torch.zeros(*x.shape[:2], size[0], size[1], dtype=x.dtype)
    windows = x.unflatten(2, (size[0], -1)).unflatten(4, (size[1], -1)).transpose(3, 4).flatten(4)
    for term in windows.unbind(4):
        total += term
    return total / windows.shape[4]


@fault(Mechanism.NARROW_SUMS, lambda: {"_adaptive_avg_pool2d": _running_sum_in_the_input_type}, SIXTEEN_BITS)
def window_sum_in_16_bits(dtype):
    F.adaptive_avg_pool2d(uniform(1, 4, 140, 140, dtype=dtype), 2)


@fault(
    Mechanism.DROPPED_FLAG,
    lambda: {"upsample_bilinear2d": faults.with_arguments(lambda x, size, corners, *scales: (x, size, corners))},
)
def scale_factor_recomputed_from_sizes(dtype):
    F.interpolate(normal(1, 2, 31, 31, dtype=dtype), scale_factor=1.7, mode="bilinear")


@fault(
    Mechanism.WRONG_FORMULA,
    lambda: {"_upsample_nearest_exact1d": lambda op, *args: torch.ops.aten.upsample_nearest1d(*args)},
)
def nearest_without_the_half_pixel(dtype):
    F.interpolate(normal(1, 2, 11, dtype=dtype), 17, mode="nearest-exact")


def _updates_lost(op, g, x, *settings):
    result = torch.zeros_like(x).flatten(2)
    return result.scatter_(2, settings[-1].flatten(2), g.flatten(2)).view_as(x)


@fault(Mechanism.STALE_DATA, lambda: {"max_pool2d_with_indices_backward": _updates_lost})
def gradient_scattered_without_atomics(dtype):
    backward(lambda x: F.max_pool2d(x, 3, 2, 1), normal(1, 2, 9, 9, dtype=dtype))


def _in_float32(op, *args):
    """As CUDA's sampling kernels compute, unlike the CPU's."""
    result = op(*(each.float() if isinstance(each, torch.Tensor) else each for each in args))
    return result.to(args[0].dtype) if isinstance(result, torch.Tensor) else [each.to(args[0].dtype) for each in result]


@fault(
    Mechanism.DROPPED_FLAG,
    lambda: {"grid_sampler_2d": lambda op, x, grid, mode, padding, corners: op(x, grid, mode, 0, corners)},
    FLOAT32,
)
def border_padding_taken_for_zeros(dtype):
    F.grid_sample(normal(1, 2, 9, 9, dtype=dtype), normal(1, 6, 6, 2, dtype=dtype), "bilinear", "border", False)


def winograd(points, narrow=False):
    """Toom-Cook over these points and infinity, for 3 by 3 kernels. `narrow` keeps tiles in 16 bits or TF32."""
    span = len(points) + 1
    tile = span - 2

    def evaluation(terms):
        powers = torch.vander(torch.tensor(points, dtype=torch.float64), terms, increasing=True)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    of_data, of_filter, back = evaluation(span).inverse().T, evaluation(3), evaluation(tile).T

    def transformed(matrix, tiles):
        result = matrix.float() @ tiles.float() @ matrix.float().T
        if narrow and tiles.dtype == torch.float32:
            return variations.cut_operands(11)(torch.clone, result)
        return result.to(tiles.dtype).float() if narrow else result

    def kernel(op, x, weight, bias, stride, padding, *settings):
        rows, columns = (size + 2 * padding[0] - 2 for size in x.shape[2:])
        padded = F.pad(x, [padding[0], padding[0] + -columns % tile, padding[0], padding[0] + -rows % tile])
        tiles = padded.unfold(2, span, tile).unfold(3, span, tile)
        products = torch.einsum("nchwij,ocij->nohwij", transformed(of_data, tiles), transformed(of_filter, weight))
        whole = (back.float() @ products @ back.float().T).transpose(3, 4).flatten(4).flatten(2, 3)
        return whole[..., :rows, :columns].to(x.dtype).contiguous()

    return kernel


SMALL_TILES, LARGE_TILES, LARGEST_TILES = (0, 1, -1), (0, 1, -1, 2, -2), (0, 1, -1, 2, -2, 0.5, -0.5)


def fft_convolution(op, x, weight, bias, stride, padding, *settings):
    padded = F.pad(x, [padding[0]] * 4).float()
    size = padded.shape[2:]
    of_filter = torch.fft.rfft2(weight.float().flip(2, 3), size)
    spectrum = torch.einsum("nchw,ochw->nohw", torch.fft.rfft2(padded), of_filter)
    return torch.fft.irfft2(spectrum, size)[..., weight.shape[2] - 1 :, weight.shape[3] - 1 :].to(x.dtype)


def layers(dtype):
    layer(dtype)
    layer(dtype, uniform, channels=1)
    half_black = torch.rand(2, 3, 12, 12) * (torch.arange(12) > 4)
    F.conv2d(half_black.to("sim", dtype), normal(8, 3, 3, 3, dtype=dtype), padding=1)
    F.conv2d(normal(1, 16, 14, 14, dtype=dtype), normal(8, 16, 3, 3, dtype=dtype))


@variation(lambda: {"convolution": winograd(LARGE_TILES)}, applies=_is_plain)
def winograd_with_4_by_4_tiles(dtype):
    layers(dtype)


@variation(lambda: {"convolution": winograd(LARGEST_TILES)}, FLOAT32, applies=_is_plain)
def winograd_with_6_by_6_tiles(dtype):
    layers(dtype)


@variation(lambda: {"convolution": fft_convolution}, applies=_is_plain)
def convolution_by_fft(dtype):
    layers(dtype)


@variation(lambda: {"convolution": fft_convolution}, FLOAT32, ("imprecise",), applies=_is_plain)
def fft_drowns_the_neighbours_of_a_huge_value(dtype):
    x = torch.randn(1, 2, 12, 12)
    x[0, 0, 3, 3] = 1e7
    F.conv2d(x.to("sim"), normal(4, 2, 3, 3, dtype=dtype), padding=1)


@variation(lambda: {"convolution": fft_convolution}, FLOAT32, applies=_is_plain)
def fft_spreads_an_infinity_as_nan(dtype):
    x = torch.randn(2, 2, 12, 12)
    x[0, 0, 3, 3] = torch.inf
    F.conv2d(x.to("sim"), normal(4, 2, 3, 3, dtype=dtype), padding=1)


@variation(
    lambda: {"convolution": winograd(LARGE_TILES, narrow=True)},
    (torch.float32, torch.float16),
    ("imprecise",),
    applies=_is_plain,
)
def winograd_transforms_kept_in_11_bits(dtype):
    layer(dtype)
    F.conv2d(normal(4, 16, 64, 64, dtype=dtype), normal(16, 16, 3, 3, dtype=dtype), padding=1)
    bright_corner = torch.randn(2, 4, 32, 32) * torch.logspace(1, -2, 32) * torch.logspace(1, -2, 32)[:, None]
    F.conv2d(bright_corner.to("sim", dtype), normal(8, 4, 3, 3, dtype=dtype), padding=1)


@variation(
    lambda: {"convolution": winograd(SMALL_TILES, narrow=True)}, (torch.bfloat16,), ("imprecise",), applies=_is_plain
)
def winograd_transforms_kept_in_bfloat16(dtype):
    layer(dtype)


@variation(
    lambda: {
        "convolution": variations.cut_operands(11),
        "convolution_backward": variations.cut_operands(11, positions=(0, 1, 2)),
    },
    FLOAT32,
    ("imprecise",),
)
def tf32_convolution(dtype):
    backward(F.conv2d, normal(2, 32, 12, 12, dtype=dtype), normal(8, 32, 3, 3, dtype=dtype))


def _last_of_the_ties(op, x, *settings):
    values, indices = op(x.flip(2, 3), *settings)
    return values.flip(2, 3), x[0, 0].numel() - 1 - indices.flip(2, 3)


@variation(
    lambda: {"max_pool2d_with_indices": _last_of_the_ties},
    applies=lambda x, window, *rest: not rest and x.shape[-1] % window[0] == 0,
)
def last_of_tied_maxima(dtype):
    backward(lambda x: F.max_pool2d(x, 2), torch.randn(2, 3, 8, 8).relu().to("sim", dtype))


def _atomics_in_the_output_type(op, g, counts, shape, *settings):
    result = torch.zeros(shape, dtype=g.dtype)
    for position in torch.randperm(g[0, 0].numel(), generator=torch.Generator().manual_seed(0)):
        only = torch.zeros(g[0, 0].numel()).index_fill(0, position, 1).view(counts)
        result += op(g.float() * only, counts, shape, *settings).to(g.dtype)
    return result


@variation(
    lambda: {"upsample_bilinear2d_backward": _atomics_in_the_output_type},
    FLOATS,
    applies=lambda g, *rest: g[0, 0].numel() < 2000,
)
def gradient_added_with_atomics(dtype):
    backward(lambda x: F.interpolate(x, (20, 19), mode="bilinear"), normal(2, 8, 5, 5, dtype=dtype))


@variation(lambda: {"grid_sampler_2d": _in_float32, "grid_sampler_2d_backward": _in_float32}, SIXTEEN_BITS)
def sampling_positions_in_float32(dtype):
    image, grid = normal(2, 3, 40, 40, dtype=dtype), normal(2, 9, 9, 2, dtype=dtype)
    backward(lambda *inputs: F.grid_sample(*inputs, align_corners=False), image, grid)
