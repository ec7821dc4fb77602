"""Stand-ins for the accelerators' attention kernels, for the simulated device. None of this has run on a GPU.

They round, draw, insist on alignment and leave memory unwritten where PyTorch's source shows that the real ones do.
"""

import math
import random
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.nn.functional import pad

aten = torch.ops.aten
FLASH, EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"
CUDNN, PLUG_IN = "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_fused_attention_overrideable"
MPS, PACKED = "_scaled_dot_product_attention_math_for_mps", "_flash_attention"
LENGTH_FIRST = "_efficient_attention"
TILE = 64
_chance = random.Random(0)  # for what no generator decides


def junk(*shape, dtype=torch.int64):
    """What `at::empty` may hold."""
    return torch.full(shape, _chance.getrandbits(14), dtype=dtype)


@dataclass
class Kernel:
    """FlashAttention-2 on [batch, heads, length, size]. The fields after the first two plant faults."""

    is_flash: bool = True  # or else it draws and scales as the memory-efficient kernel does
    recomputes: bool = False  # its backward pass takes nothing from the saved results
    scale_factor: float = 1.0
    has_gain: bool = True
    rate_factor: float = 1.0
    seed_shift: int = 0
    causal_shift: int = 0
    pairs_by_remainder: bool = False
    lost_key: int | None = None  # from the weighted sum only
    has_its_own_generator: bool = False

    def seed(self, rate):
        if not rate:
            return junk()
        return torch.tensor(_chance.getrandbits(40)) if self.has_its_own_generator else torch.randint(1, 2**40, ())

    def _kept(self, seed, shape, rate):
        if not rate:
            return torch.ones(())
        draws, rate = torch.Generator().manual_seed(int(seed) + self.seed_shift), rate * self.rate_factor
        if self.is_flash:
            return (torch.randint(256, shape, generator=draws, dtype=torch.int16) <= int(255 * (1 - rate))).float()
        return (torch.rand(shape, generator=draws) >= rate).float()

    def _per_head(self, x, heads):
        group = heads // x.shape[1]
        return (x.repeat(1, group, 1, 1) if self.pairs_by_remainder else x.repeat_interleave(group, 1)).float()

    def _scores(self, q, k, bias, causal, scale):
        factor = (scale or q.shape[-1] ** -0.5) * self.scale_factor
        scores = q.float() @ self._per_head(k, q.shape[1]).mT * factor
        if bias is not None:
            scores = scores.masked_fill(~bias, -math.inf) if bias.dtype is torch.bool else scores + bias
        if causal:
            ahead = (k.shape[2] - q.shape[2]) * self.is_flash + self.causal_shift
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(ahead + 1), -math.inf)
        return scores, factor

    def _dropped(self, weights, kept, rate, dtype):
        """Cast for the matrix unit, and the factor that is still to come."""
        gain = 1 / (1 - rate) if self.has_gain else 1.0
        weights = (weights * kept).to(dtype)
        if self.lost_key is not None:
            weights[..., self.lost_key] = 0
        return (weights.float(), gain) if self.is_flash else ((weights * torch.tensor(gain).to(dtype)).float(), 1.0)

    def forward(self, q, k, v, bias, rate, causal, scale, seed):
        scores, _ = self._scores(q, k, bias, causal, scale)
        top = pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True).nan_to_num(neginf=0.0)
        weights = (scores - top).exp()
        divisor = weights.sum(-1, keepdim=True)
        weights, gain = self._dropped(weights, self._kept(seed, scores.shape, rate), rate, q.dtype)
        out = weights @ self._per_head(v, q.shape[1]) * (gain / divisor.masked_fill(divisor == 0, 1))
        return out.to(q.dtype), (top + divisor.log()).nan_to_num(neginf=math.inf, posinf=math.inf).squeeze(-1)

    def backward(self, g, q, k, v, out, levels, bias, rate, causal, scale, seed):
        (scores, factor), dtype, heads = self._scores(q, k, bias, causal, scale), q.dtype, q.shape[1]
        kept, gain = self._kept(seed, scores.shape, rate), 1 / (1 - rate) if self.has_gain else 1.0
        p = scores.softmax(-1) if self.recomputes else (scores - levels[..., None]).exp()
        products = g.float() @ self._per_head(v, heads).mT * kept
        mean = (p * products if self.recomputes else g.float() * out.float() / gain).sum(-1, keepdim=True)
        d_scores = p * (products - mean)
        ds, keys = d_scores.to(dtype).float(), self._per_head(k, heads)
        tiles = [one @ other for one, other in zip(ds.split(TILE, -1), keys.split(TILE, -2), strict=True)]
        dq = sum(_chance.sample(tiles, len(tiles)))  # by atomics
        weights, rest = self._dropped(p, kept, rate, dtype)

        def by_group(x):
            return x.to(dtype).unflatten(1, (k.shape[1], -1)).sum(2)

        dk, dv = by_group(ds.mT @ q.float() * (factor * gain)), by_group(weights.mT @ g.float() * rest)
        d_bias = None if bias is None else (d_scores * gain).sum_to_size(bias.shape).to(dtype)
        return (dq * (factor * gain)).to(dtype), dk, dv, d_bias


def _require_alignment(bias):
    if bias is not None and (bias.stride(3) != 1 or any(each % 8 for each in bias.stride()[:3])):
        raise RuntimeError("attn_bias is not correctly aligned")


def _state(seed):
    return torch.stack([seed, torch.tensor(0)]).view(torch.uint64)


def _swapped(*tensors):
    return [each.transpose(1, 2) for each in tensors]


def _sequences(x, starts):
    return [x[None, start:end].transpose(1, 2) for start, end in pairwise(starts.tolist())]


def _packed(parts):
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def kernels(forward=None, backward=None, **both):
    """For `simulator.replaced`. The arguments are fields of `Kernel`, for either pass or for both."""
    ahead, back = both | (forward or {}), both | (backward or {})
    flash, flash_back = Kernel(**ahead), Kernel(**back)
    other, other_back = Kernel(False, **ahead), Kernel(False, **back)

    def flash_forward(op, q, k, v, rate=0.0, causal=False, debug=False, scale=None):
        results = flash.forward(q, k, v, None, rate, causal, scale, seed := flash.seed(rate))
        return *results, None, None, q.shape[2], k.shape[2], _state(seed), junk().view(torch.uint64), q.new_empty(0)

    def flash_backward(op, g, q, k, v, out, levels, *rest, scale=None):
        *_, rate, causal, state, _ = rest
        return flash_back.backward(g, q, k, v, out, levels, None, rate, causal, scale, state.view(torch.int64)[0])[:3]

    def efficient_forward(op, q, k, v, bias, saves, rate=0.0, causal=False, scale=None):
        _require_alignment(bias)
        out, levels = other.forward(q, k, v, bias, rate, causal, scale, seed := other.seed(rate))
        levels = pad(levels, (0, -q.shape[2] % 32), value=junk().item())
        return out, levels if saves else levels[..., :0], seed, torch.tensor(0) if rate else junk()

    def efficient_backward(op, g, q, k, v, bias, out, levels, seed, _, rate, wanted, causal=False, scale=None):
        _require_alignment(bias)
        results = other_back.backward(g, q, k, v, out, levels[..., : q.shape[2]], bias, rate, causal, scale, seed)
        return *results[:3], results[3] if wanted[3] else None

    def length_first_forward(op, q, k, v, bias, *rest, **options):
        *_, rate, mask_type, saves = rest
        out, *others = efficient_forward(
            op, *_swapped(q, k, v), bias, saves, rate, mask_type == 1, options.get("scale")
        )
        return *_swapped(out), *others, q.shape[1], k.shape[1]

    def length_first_backward(op, g, q, k, v, bias, out, *rest, **options):
        *_, levels, rate, seed, offset, mask_type, bias_too = rest
        saved, wanted = (*_swapped(out), levels, seed, offset), [True, True, True, bias_too]
        *results, d_bias = efficient_backward(op, *_swapped(g, q, k, v), bias, *saved, rate, wanted, mask_type == 1)
        return *_swapped(*results), d_bias

    def cudnn_forward(op, q, k, v, bias, saves, rate=0.0, causal=False, debug=False, scale=None):
        out, levels = other.forward(q, k, v, bias, rate, causal, scale, seed := other.seed(rate))
        return out, levels[..., None], None, None, q.shape[2], k.shape[2], seed, torch.tensor(0), None

    def cudnn_backward(op, g, q, k, v, out, levels, seed, _, bias, *rest, scale=None):
        return other_back.backward(g, q, k, v, out, levels[..., 0], bias, *rest[-2:], scale, seed)[:3]

    def plug_in_forward(op, q, k, v, bias=None, rate=0.0, causal=False, debug=False, scale=None):
        out, levels, *rest = cudnn_forward(op, q, k, v, bias, True, rate, causal, scale=scale)
        return out, levels[..., 0], *rest

    def plug_in_backward(op, g, q, k, v, bias, wanted, out, levels, *rest, scale=None):
        *_, rate, causal, seed, _ = rest
        *results, d_bias = other_back.backward(g, q, k, v, out, levels, bias, rate, causal, scale, seed)
        return *results, d_bias if wanted[3] or bias is None else junk(*bias.shape, dtype=q.dtype)

    def mps(op, q, k, v, mask=None, rate=0.0, causal=False, scale=None):
        weights = junk(*q.shape[:3], k.shape[2], dtype=q.dtype)
        return other.forward(q, k, v, mask, rate, causal, scale, None)[0], weights

    def packed_forward(op, q, k, v, q_starts, k_starts, _, __, rate, causal, debug, scale=None):
        seed, parts = flash.seed(rate), map(_sequences, (q, k, v), (q_starts, k_starts, k_starts))
        each = [
            flash.forward(*own, None, rate, causal, scale, seed + at) for at, own in enumerate(zip(*parts, strict=True))
        ]
        out, levels = map(_packed, zip(*each, strict=True))
        return out, levels.T.contiguous(), _state(seed), junk().view(torch.uint64), q.new_empty(0)

    def packed_backward(op, g, q, k, v, out, levels, q_starts, k_starts, *rest, scale=None):
        (*_, rate, causal, state, _), starts = rest, (q_starts, q_starts, k_starts, k_starts, q_starts, q_starts)
        parts, seed = (
            zip(*map(_sequences, (g, q, k, v, out, levels.T), starts), strict=True),
            state.view(torch.int64)[0],
        )
        each = [flash_back.backward(*own, None, rate, causal, scale, seed + at)[:3] for at, own in enumerate(parts)]
        return tuple(map(_packed, zip(*each, strict=True)))

    return {
        f"{FLASH}.default": flash_forward,
        f"{FLASH}_backward": flash_backward,
        EFFICIENT: efficient_forward,
        f"{EFFICIENT}_backward": efficient_backward,
        f"{LENGTH_FIRST}_forward": length_first_forward,
        f"{LENGTH_FIRST}_backward": length_first_backward,
        CUDNN: cudnn_forward,
        f"{CUDNN}_backward": cudnn_backward,
        PLUG_IN: plug_in_forward,
        f"{PLUG_IN}_backward": plug_in_backward,
        MPS: mps,
        f"{PACKED}_forward.default": packed_forward,
        f"{PACKED}_backward": packed_backward,
    }


def on_the_device(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).to("sim")


def inputs(dtype=torch.bfloat16, batch=2, heads=(4, 2), lengths=(70, 90), size=16):
    """q, k, v and a gradient."""
    return [on_the_device(batch, heads[at], lengths[at], size, dtype=dtype) for at in (0, 1, 1, 0)]


def aligned_bias(q, k, room=8):
    """As `scaled_dot_product_attention` passes a mask on: its rows padded and cut back, and expanded over the heads."""
    keys = k.shape[2]
    padded = on_the_device(len(q), 1, q.shape[2], keys + -keys % room, dtype=q.dtype)
    return padded[..., :keys].expand(-1, q.shape[1], -1, -1)


def attend(op, q, k, v, g, rate=0.0, causal=False, bias=None, bias_too=False):
    """Both passes of one of the ops. Returns the output and the gradients."""
    forward, wanted = getattr(aten, op, None), [True, True, True, bias_too]
    if op == MPS:
        return [forward(q, k, v, bias, rate, causal)[0]]
    backward = getattr(aten, f"{op}_backward")
    if op == PACKED:
        starts = [torch.tensor([0, 0, n // 3, n], dtype=torch.int32).to("sim") for n in (q.shape[2], k.shape[2])]
        (q, k, v, g), sizes = (each[0].transpose(0, 1) for each in (q, k, v, g)), (*starts, q.shape[2], k.shape[2])
        out, levels, *state, _ = aten._flash_attention_forward(q, k, v, *sizes, rate, causal, False)
        return [out, *backward(g, q, k, v, out, levels, *sizes, rate, causal, *state)]
    if op == LENGTH_FIRST:
        (q, k, v, g), mask_type = _swapped(q, k, v, g), int(causal)
        out, levels, seed, offset, *sizes = aten._efficient_attention_forward(
            q, k, v, bias, *[None] * 4, rate, mask_type, True
        )
        return [
            out,
            *backward(g, q, k, v, bias, out, None, None, *sizes, levels, rate, seed, offset, mask_type, bias_too),
        ]
    if op == EFFICIENT:
        out, levels, *state = forward(q, k, v, bias, True, rate, causal)
        return [out, *backward(g, q, k, v, bias, out, levels, *state, rate, wanted, causal)]
    out, levels, *sizes, seed, offset, _ = forward(
        q, k, v, *{FLASH: [], CUDNN: [bias, True], PLUG_IN: [bias]}[op], rate, causal
    )
    if op == FLASH:
        return [out, *backward(g, q, k, v, out, levels, *sizes, rate, causal, seed, offset)]
    if op == CUDNN:
        return [out, *backward(g, q, k, v, out, levels, seed, offset, bias, *sizes, rate, causal)]
    return [out, *backward(g, q, k, v, bias, wanted, out, levels, *sizes, rate, causal, seed, offset)]
