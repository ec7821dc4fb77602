import torch
import torch.nn.functional as F

from scoreboard.catalogue import Mechanism, fault, normal, uniform, variation
from ulprit.simulator import faults

FLOAT32 = (torch.float32,)


def train(layer, *shapes, dtype, offset=0):
    x, *parameters = (normal(*shape, dtype=dtype).requires_grad_() for shape in shapes)
    y = layer(x + offset, *parameters)
    y.backward(normal(*y.shape, dtype=dtype))


def layer_norm(dtype, offset=0):
    rows = 40 if dtype == torch.float32 else 12  # the CPU's own kernel adds rows in 16 bits, which shows on more
    train(lambda x, *affine: F.layer_norm(x, (96,), *affine), (rows, 96), (96,), (96,), dtype=dtype, offset=offset)


def batch_norm(dtype, shape=(4, 6, 5, 5)):
    running = normal(6, dtype=dtype), uniform(6, dtype=dtype)
    train(lambda x, *affine: F.batch_norm(x, *running, *affine, True, 0.5), shape, (6,), (6,), dtype=dtype)


def biased_running_variance(op, x, weight, bias, running_mean, running_var, training, momentum, eps):
    running_var.lerp_(x.transpose(0, 1).flatten(1).var(1, correction=0), momentum)
    return op(x, weight, bias, running_mean, running_var.clone(), training, momentum, eps)


def last_row_left_out_of_the_weight_gradient(op, g, *rest):
    of_input, _, of_bias = op(g, *rest)
    return of_input, op(torch.cat([g[:-1], 0 * g[-1:]]), *rest)[1], of_bias


def online_softmax(op, x, dim, half_to_float):
    peak, total = torch.full_like(x[:, 0], -torch.inf, dtype=torch.float32), 0
    for column in x.float().unbind(1):
        higher = torch.maximum(peak, column)
        peak, total = higher, total * (peak - higher).exp() + (column - higher).exp()
    return ((x - peak[:, None]).exp() * total.reciprocal()[:, None]).to(x.dtype)


def folded_layer_norm(op, x, shape, weight, bias, eps):
    _, mean, rstd = op(x.float(), shape, None, None, eps)
    scale = rstd * weight
    return (x * scale + (bias - mean * scale)).to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)


def saving_the_variance():
    def forward(op, x, *rest):
        y, mean, _ = op(x, *rest)
        return y, mean, x.transpose(0, 1).flatten(1).var(1, correction=0)

    def backward(op, g, x, weight, running_mean, running_var, mean, variance, training, eps, wanted):
        return op(g, x, weight, running_mean, running_var, mean, (variance + eps).rsqrt(), training, eps, wanted)

    return {"native_batch_norm": forward, "native_batch_norm_backward": backward}


@fault(Mechanism.WRONG_TAIL, lambda: {"_softmax": lambda op, x, *rest: x.exp() / x[:, :-1].exp().sum(1, True)})
def softmax_sum_misses_its_tail(dtype):
    normal(32, 65, dtype=dtype).softmax(1)


@fault(Mechanism.WRONG_FORMULA, lambda: {"_softmax": faults.spoiled(torch.Tensor.nan_to_num_)})
def softmax_swallows_nan(dtype):
    normal(4, 9, dtype=dtype).log().softmax(1)


@fault(Mechanism.WRONG_FORMULA, lambda: {"_log_softmax": lambda op, x, dim, _: x.softmax(dim).log()})
def log_softmax_underflows(dtype):
    (60 * normal(8, 32, dtype=dtype)).log_softmax(1)


@fault(Mechanism.DROPPED_FLAG, lambda: {"_softmax_backward_data": lambda op, g, y, dim, kind: op(g, y, -1, kind)})
def softmax_backward_ignores_dim(dtype):
    train(lambda x: x.softmax(0), (16, 16), dtype=dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {"native_layer_norm": lambda op, *args: op(*args[:-1], 0.0)})
def eps_ignored(dtype):
    F.layer_norm(normal(16, 64, dtype=dtype) / 100, (64,))


@fault(Mechanism.WRONG_TAIL, lambda: {"native_layer_norm_backward": last_row_left_out_of_the_weight_gradient})
def weight_gradient_lacks_a_row(dtype):
    layer_norm(dtype)


@fault(Mechanism.WRONG_FORMULA, lambda: {"native_batch_norm": biased_running_variance})
def running_variance_is_biased(dtype):
    batch_norm(dtype, (8, 6))


@fault(Mechanism.FLIPPED_BIT, lambda: {"native_batch_norm_backward": faults.flipped_bit(8, 11)}, FLOAT32)
def flipped_bit_in_a_batch_norm_gradient(dtype):
    batch_norm(dtype)


def _as_if_contiguous(x, *rest):
    return x.permute(0, 2, 3, 1).reshape(x.shape), *rest


@fault(Mechanism.IGNORED_STRIDES, lambda: {"native_group_norm": faults.with_arguments(_as_if_contiguous)})
def group_norm_reads_another_layout(dtype):
    F.group_norm(normal(2, 8, 5, 5, dtype=dtype), 2)


@variation(lambda: {"_softmax": online_softmax}, applies=lambda x, dim, _: dim == 1)
def online_softmax_on_rising_scores(dtype):
    (4 * normal(8, 256, dtype=dtype)).sort().values.softmax(1)


@variation(lambda: {"native_layer_norm": folded_layer_norm})
def folded_scale_and_shift(dtype):
    layer_norm(dtype, offset=30)


@variation(saving_the_variance)
def batch_norm_saves_the_variance(dtype):
    batch_norm(dtype)
