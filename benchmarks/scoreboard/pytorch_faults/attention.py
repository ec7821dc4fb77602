import math

import torch
from scoreboard.catalogue import real_fault
from torch.nn.functional import scaled_dot_product_attention

FLASH = "_scaled_dot_product_flash_attention_for_cpu"


@real_fault("bug", FLASH, reported=141128)
def attention_swallows_a_nan_query():
    """In a short sequence, a query that holds NaN gets zeros, as if it saw no key."""
    q, ones = torch.full((1, 1, 1, 8), math.nan), torch.ones(1, 1, 3, 8)
    return scaled_dot_product_attention(q, ones, ones)[0, 0, 0, 0].item(), math.nan


@real_fault("bug", FLASH)
def causal_attention_without_a_positive_scale():
    """Causal attention gives NaN for a scale of zero or less, because the mask's −∞ is multiplied by the scale."""
    ones = torch.ones(1, 1, 40, 8)
    return scaled_dot_product_attention(ones, ones, ones, is_causal=True, scale=0.0)[0, 0, 0, 0].item(), 1.0


@real_fault("bug", FLASH)
def infinite_score_gives_zeros_in_16_bits():
    """In 16 bits, a row with a score of +∞ comes out as zeros. In float32 its softmax is NaN."""
    ones, mask = torch.ones(1, 1, 32, 8, dtype=torch.bfloat16), torch.zeros(32, 32, dtype=torch.bfloat16)
    mask[0, 2] = math.inf
    return scaled_dot_product_attention(ones, ones, ones, mask)[0, 0, 0, 0].item(), math.nan


@real_fault("imprecise", FLASH)
def attention_overflows_before_it_divides():
    """The weighted mean of large finite values is infinite, because their sum is normalised last."""
    zeros, values = torch.zeros(1, 1, 20, 8), torch.full((1, 1, 20, 8), 2.0**126)
    return scaled_dot_product_attention(zeros, zeros, values)[0, 0, 0, 0].item(), 2.0**126


@real_fault("bug", "_transformer_encoder_layer_fwd", "_native_multi_head_attention", reported=118628)
def encoder_fast_path_takes_a_float_mask_as_boolean():
    """The fast path hides every key where a float mask is not zero.

    Such a mask is documented to be added to the scores.
    """
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(1, 3, 8)
    with torch.no_grad():
        return layer(x, 1e-9 * torch.eye(3))[0, 0].tolist(), layer(x)[0, 0].tolist()
