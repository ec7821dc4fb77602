"""A 16-bit input makes 16-bit steps lawful, and excuses no mistake."""

import pytest
import torch
import torch.nn.functional as F

import ulprit

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@SIXTEEN_BITS
@pytest.mark.parametrize("has_a_copy", [False, True])
def test_master_weights_keep_their_own_allowance(dtype, has_a_copy):
    def step(weights, gradient, decay=0.1):
        new = weights * (1 - 1e-3 * decay) - 1e-3 * gradient.float()
        return [new, new.to(dtype)] if has_a_copy else new

    args = normal(4096), normal(64, 64).flatten().to(dtype)
    ulprit.assert_correct(step(*args), step, args, strict=True)
    with pytest.raises(AssertionError, match=r"^unchecked.*in float32"):
        ulprit.assert_correct(step(*args, decay=0), step, args)
    if not has_a_copy:
        with pytest.raises(AssertionError, match=r"^bug"):
            ulprit.assert_correct(step(*args, decay=0), step, [each.float() for each in args])


def test_a_tail_that_is_never_updated_does_not_pass():
    def whole_blocks(weights, gradient):
        return weights - 1e-4 * gradient.float() * (torch.arange(len(weights)) < len(weights) // 64 * 64)

    args, sizes = (normal(1024), normal(32, 32).flatten().bfloat16()), {1024: [1000]}
    report = ulprit.verify(whole_blocks, lambda w, g: w - 1e-4 * g.float(), args, sizes=sizes, quiet=True)
    assert report.verdict in ("unchecked", "bug")


@SIXTEEN_BITS
def test_a_rounded_scalar_is_not_accused_and_passes_once_the_reference_has_it(dtype):
    x, scale = normal(64, 64).to(dtype), torch.tensor(2.66, dtype=dtype)
    ulprit.assert_correct(x.float() * scale.exp(), lambda x, scale: x.float() * scale.exp(), (x, scale))
    with pytest.raises(AssertionError, match=r"^unchecked"):
        ulprit.assert_correct(x.float() * scale.exp(), lambda x, scale: x.float() * scale.float().exp(), (x, scale))


def test_an_average_that_never_moves_does_not_pass():
    def average(old, new):
        return 0.999 * old + 0.001 * new.float()

    args = normal(4096), (normal(4096) + normal(64, 64).flatten() / 10).bfloat16()
    assert ulprit.verify(lambda old, new: old.clone(), average, args, quiet=True).verdict == "bug"
    with pytest.raises(AssertionError):
        ulprit.assert_correct(args[0], average, args)


@pytest.mark.slow
def test_a_wide_loss_that_drops_a_token_does_not_pass():
    def loss(logits, end=None):
        return logits.float().log_softmax(-1)[:, :end, 0].sum(-1)

    args = (normal(8, 64, 100).bfloat16(),)
    assert ulprit.verify(lambda logits: loss(logits, -1), loss, args, quiet=True).verdict in ("unchecked", "bug")
    with pytest.raises(AssertionError):
        ulprit.assert_correct(loss(*args, -1), loss, args)


@pytest.mark.slow
def test_a_16_bit_gradient_does_not_excuse_a_wide_loss():
    def by_all_tokens(x, y):
        return F.cross_entropy(x.float(), y, reduction="sum") / len(y)

    args = normal(32, 100).bfloat16(), torch.arange(32).index_fill(0, torch.tensor([3]), -100)
    report = ulprit.verify(by_all_tokens, lambda x, y: F.cross_entropy(x.float(), y), args, gradients=True, quiet=True)
    assert report.verdict in ("unchecked", "bug")


def test_a_small_mistake_in_a_wide_loss_does_not_pass():
    x, y = normal(512, 100).bfloat16(), torch.arange(512) % 100
    with pytest.raises(AssertionError, match=r"^unchecked"):
        ulprit.assert_correct(F.cross_entropy(x[1:].float(), y[1:]), lambda x: F.cross_entropy(x.float(), y), (x,))


@pytest.mark.slow
def test_a_right_result_beside_a_wide_loss_does_not_excuse_it():
    def loss(x, scale=1.0):
        return scale * F.cross_entropy(x.float(), torch.arange(512) % 100), x.float().logsumexp(1)

    x = normal(512, 100).bfloat16()
    ulprit.assert_correct(loss(x), loss, (x,))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(loss(x, 1.01), loss, (x,))


def test_a_16_bit_copy_shows_no_cast_of_the_master_weights():
    def step(weights, gradient, rate=1e-4):
        return (new := weights - rate * gradient), new.bfloat16()

    args = tuple(normal(2, 4096))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(step(*args, rate=0), step, args)


def attention(q, k, v, dtype=torch.float32):
    return (q.float() @ k.float().mT / 32**0.5).softmax(-1).to(dtype).float() @ v.float()


@pytest.mark.slow
@SIXTEEN_BITS
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda q, k, v: attention(q, k, v, q.dtype), attention),
        (lambda q, k, v: attention((q * 0.3).float() / 0.3, k, v), attention),
        (lambda q, k, v: (q @ k.mT).float(), lambda q, k, v: q.float() @ k.float().mT),
        (lambda q, k, v: q.float() + F.gelu(k), lambda q, k, v: q.float() + F.gelu(k.float())),
    ],
)
def test_a_wide_result_may_have_16_bit_steps(kernel, reference, dtype):
    args = tuple(normal(3, 2, 64, 32).to(dtype))
    ulprit.assert_correct(kernel(*args), reference, args, strict=True)
    assert ulprit.verify(kernel, reference, args, quiet=True).verdict == "rounding"


def test_positions_in_16_bits_do_not_pass_and_a_16_bit_table_does():
    def rotated(x, positions=torch.float32, table=torch.float32):
        angles = torch.arange(len(x)).to(positions).float()[:, None] * 10000 ** (-torch.arange(32) / 32)
        (p, q), cos, sin = x.to(table).chunk(2, -1), angles.cos().to(table), angles.sin().to(table)
        return torch.cat([p * cos - q * sin, q * cos + p * sin], -1).to(x.dtype)

    x = normal(512, 64).bfloat16()
    ulprit.assert_correct(rotated(x, table=x.dtype), rotated, (x,))
    with pytest.raises(AssertionError, match=r"^unchecked.*positions"):
        ulprit.assert_correct(rotated(x, positions=x.dtype), rotated, (x,))
