"""Mistakes that real ports have made, each planted in the library's code or its configuration.

Each gives the candidate, the reference, the inputs, a part of the module's path, and words that the answer has to have.
"""

import types

import torch
import torch.nn.functional as F

from scoreboard.ports.architectures import build, inputs_for, with_eager_attention


def _configured(name, dtype, own, other, length=24):
    reference = build(name, dtype, "eager" if "Gemma2" in name else "sdpa", **other)
    return build(name, dtype, "eager", **own), reference, inputs_for(reference, length)


def _patched(name, dtype, length=24, **changes):
    reference = build(name, dtype, **changes)
    return with_eager_attention(reference), reference, inputs_for(reference, length)


def gelu_variant(dtype):
    settings = ({"hidden_act": each} for each in ("gelu", "gelu_pytorch_tanh"))
    return *_configured("LlamaForCausalLM", dtype, *settings), "layers.0.mlp", "erf GELU here, tanh GELU there"


def rotary_angles_in_bfloat16(dtype):
    def forward(self, x, position_ids):
        angles = position_ids[..., None].bfloat16() * self.inv_freq.bfloat16()
        angles = torch.cat([angles, angles], -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    candidate, *rest = _patched("LlamaForCausalLM", dtype, length=256)
    candidate.model.rotary_emb.forward = types.MethodType(forward, candidate.model.rotary_emb)
    return candidate, *rest, "rotary_emb", "bfloat16"


def order_of_a_norms_cast(dtype):
    def forward(self, x):
        normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)
        return (normed.bfloat16() * (1 + self.weight.float())).to(x.dtype)

    candidate, *rest = _patched("GemmaForCausalLM", dtype)
    for part in (each for name, each in candidate.named_modules() if name.endswith("norm")):
        part.forward = types.MethodType(forward, part)
    return candidate, *rest, "layers.0.input_layernorm", "bfloat16"


def embedding_scales_dtype(dtype):
    def scaled_by(scale):
        return lambda self, ids: F.embedding(ids, self.weight) * scale()

    candidate, reference, inputs = _patched("GemmaForCausalLM", dtype, hidden_size=48)
    for model, scale in ((candidate, lambda: torch.tensor(48**0.5).bfloat16()), (reference, lambda: 48**0.5)):
        model.model.embed_tokens.forward = types.MethodType(scaled_by(scale), model.model.embed_tokens)
    return candidate, reference, inputs, "embed_tokens", "bfloat16"


def eps(dtype):
    settings = ({"rms_norm_eps": each} for each in (1e-6, 1e-5))
    return *_configured("LlamaForCausalLM", dtype, *settings), "layers.0.input_layernorm", "1e-6 here, 1e-5 there"


def window_off_by_one(dtype):
    settings = ({"sliding_window": each} for each in (9, 8))
    return *_configured("MistralForCausalLM", dtype, *settings), "MistralModel", "visible here and masked there"


def _resized(dtype, resize):
    """The model is made for larger images, so it resizes its table of positions."""
    candidate, reference, inputs = _patched("Dinov2Model", dtype, image_size=48)
    embeddings = candidate.embeddings

    def positions(self, tokens, height, width):
        grid = self.position_embeddings[:, 1:].reshape(1, 6, 6, -1).permute(0, 3, 1, 2).float()
        patches = resize(grid).to(tokens.dtype).permute(0, 2, 3, 1).reshape(1, 16, -1)
        return torch.cat([self.position_embeddings[:, :1], patches], 1)

    embeddings.interpolate_pos_encoding = types.MethodType(positions, embeddings)
    return candidate, reference, inputs, "embeddings"


def align_corners(dtype):
    return *_resized(dtype, lambda x: F.interpolate(x, (4, 4), mode="bicubic", align_corners=True)), "align_corners"


def bicubic_coefficient(dtype):
    def resize(x, a=-0.5):
        sources = (torch.arange(4) + 0.5) * 1.5 - 0.5
        taps = sources.floor()[:, None] + torch.arange(-1, 3)
        d = (taps - sources[:, None]).abs()
        weights = torch.where(d <= 1, (2 * d - 3) * d * d + 1 + a * (d - 1) * d * d, (d - 1) * (d - 2) ** 2 * a)
        matrix = torch.zeros(4, 6).scatter_add(1, taps.clamp(0, 5).long(), weights)
        return matrix @ x @ matrix.T

    return *_resized(dtype, resize), ""


def yarn_factor(dtype):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    settings = ({"rope_parameters": {**yarn, **each}} for each in ({"attention_factor": 1.0}, {}))
    return *_configured("LlamaForCausalLM", dtype, *settings), "rotary_emb", "0.878249 times"


def attention_scale(dtype):
    settings = ({"query_pre_attn_scalar": each} for each in (16, 18))
    return *_configured("Gemma2ForCausalLM", dtype, *settings), "layers.0.self_attn", "0.25 here, 0.2357023 there"


def missing_soft_cap(dtype):
    settings = ({"attn_logit_softcapping": each} for each in (None, 50.0))
    return *_configured("Gemma2ForCausalLM", dtype, *settings), "layers.0.self_attn", "tanh"


MOVE_A_CAST = (rotary_angles_in_bfloat16, order_of_a_norms_cast, embedding_scales_dtype)
MISTAKES = (
    *(gelu_variant, eps, window_off_by_one, align_corners, bicubic_coefficient),
    *(yarn_factor, attention_scale, missing_soft_cap, *MOVE_A_CAST),
)
