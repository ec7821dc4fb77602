import torch
import torch.nn.functional as F

from scoreboard.catalogue import Mechanism, fault, normal, uniform, variation
from ulprit.simulator import faults

FLOAT32 = (torch.float32,)


def classes(count, *shape):
    return torch.randint(count, shape).to("sim")


def classify(dtype, samples=64):
    scores = normal(samples, 10, dtype=dtype).requires_grad_()
    F.cross_entropy(scores, classes(10, samples), uniform(10, dtype=dtype), ignore_index=3).backward()


def regress(loss, dtype, **options):
    loss(normal(33, 9, dtype=dtype).requires_grad_(), normal(33, 9, dtype=dtype), **options).backward()


def transcribe(dtype):
    log_probs = normal(40, 3, 7, dtype=dtype).log_softmax(2).requires_grad_()
    F.ctc_loss(log_probs, classes(6, 3, 9) + 1, [40, 31, 25], [9, 4, 7]).backward()


def with_argument(position, change):
    return faults.with_arguments(lambda *args: (*args[:position], change(args[position]), *args[position + 1 :]))


def shuffled_nll(op, x, target, *rest):
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(1))
    return tuple(each.to(x.dtype) for each in op(x[order].float(), target[order], rest[0].float(), *rest[1:]))


def stepwise_mse(op, x, target, *rest):
    return (x - target).square().mean()


def logits_by_absolute_value(op, x, target, *rest):
    return x.clamp(min=0) - x * target + (-x.abs()).exp().log1p()


@fault(Mechanism.DROPPED_FLAG, lambda: {"nll_loss_backward": with_argument(5, lambda _: -100)})
def ignored_class_gets_a_gradient(dtype):
    classify(dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {"nll_loss_forward": with_argument(2, lambda _: None)})
def class_weights_ignored(dtype):
    classify(dtype)


@fault(Mechanism.WRONG_TAIL, lambda: {"nll_loss_forward": lambda op, x, target, *rest: op(x[:-1], target[:-1], *rest)})
def last_sample_lost(dtype):
    F.nll_loss(normal(1025, 4, dtype=dtype), classes(4, 1025), reduction="sum")


def _stalling_mse(op, x, target, *rest):
    return (sum((x - target).square().bfloat16()) / len(x)).to(x.dtype)


@fault(Mechanism.NARROW_SUMS, lambda: {"mse_loss": _stalling_mse})
def squared_errors_added_in_bfloat16(dtype):
    F.mse_loss(normal(2048, dtype=dtype), normal(2048, dtype=dtype))


@fault(Mechanism.STALE_DATA, lambda: {"huber_loss_backward": with_argument(4, lambda _: 1.0)})
def stale_delta(dtype):
    regress(F.huber_loss, dtype, delta=1.25)


@fault(Mechanism.FLIPPED_BIT, lambda: {"smooth_l1_loss_backward": faults.flipped_bit(2, 40)})
def flipped_bit_in_a_gradient(dtype):
    regress(F.smooth_l1_loss, dtype)


@fault(Mechanism.WRONG_FORMULA, lambda: {"binary_cross_entropy": with_argument(0, lambda x: x.clamp(min=1e-7))})
def probabilities_clamped_instead_of_logarithms(dtype):
    F.binary_cross_entropy(uniform(64, dtype=dtype).round(), uniform(64, dtype=dtype))


@fault(Mechanism.WRONG_FORMULA, lambda: {"multilabel_margin_loss_forward": with_argument(1, torch.abs)}, FLOAT32)
def padding_read_as_labels(dtype):
    F.multilabel_margin_loss(normal(8, 6, dtype=dtype), classes(7, 8, 6) - 1)


@fault(Mechanism.WRONG_TAIL, lambda: {"_ctc_loss_backward": faults.spoiled(lambda g: g[-1].mul_(0.99))}, FLOAT32)
def last_frame_of_the_ctc_gradient_off(dtype):
    transcribe(dtype)


@variation(
    lambda: {"nll_loss_forward": shuffled_nll}, applies=lambda x, target, weight, reduction, ignored: reduction != 0
)
def samples_added_in_another_order(dtype):
    classify(dtype, 2048)


@variation(lambda: {"mse_loss": stepwise_mse}, applies=lambda x, target, reduction=1: reduction == 1)
def every_step_rounded_to_the_storage_type(dtype):
    regress(F.mse_loss, dtype)


@variation(
    lambda: {"binary_cross_entropy_with_logits": logits_by_absolute_value},
    applies=lambda *args: args[2:] == (None, None, 0),
)
def other_stable_formula_for_logits(dtype):
    F.binary_cross_entropy_with_logits(
        8 * normal(512, dtype=dtype), uniform(512, dtype=dtype).round(), reduction="none"
    )
