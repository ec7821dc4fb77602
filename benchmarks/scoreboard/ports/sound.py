"""Pairs that compute one function. Each takes a dtype, and gives the candidate, the reference and their inputs."""

import copy
from functools import partial

import torch

from scoreboard.ports.architectures import ARCHITECTURES, build, cast, inputs_for, with_eager_attention


def eager_against_sdpa(name, dtype):
    model = build(name, dtype)
    return with_eager_attention(model), model, inputs_for(model)


def against_float32(name, dtype):
    model = build(name)
    return (
        cast(with_eager_attention(model), torch.float16 if dtype == torch.float32 else dtype),
        model,
        inputs_for(model),
    )


def decoded(model, input_ids, prompt=16):
    output = model(input_ids[:, :prompt], use_cache=True)
    logits = [output.logits]
    for at in range(prompt, input_ids.shape[1]):
        output = model(input_ids[:, at : at + 1], **{name: output[name] for name in output if name != "logits"})
        logits.append(output.logits)
    return torch.cat(logits, 1)


def cached(name, dtype):
    model = build(name, dtype)
    return partial(decoded, model), lambda input_ids: model(input_ids, use_cache=False).logits, inputs_for(model)


def generated(dtype):
    model = build("LlamaForCausalLM", dtype)
    generate = partial(model.generate, max_new_tokens=12, min_new_tokens=12, do_sample=False)
    return partial(generate, use_cache=True), partial(generate, use_cache=False), inputs_for(model, 8)


def in_a_padded_batch(model, input_ids, padding=5):
    batch = torch.cat(
        [torch.nn.functional.pad(input_ids[:1], (padding, 0)), torch.full((1, input_ids.shape[1] + padding), 7)]
    )
    mask = (batch != 0).long()
    return model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits


def padded(dtype):
    model = build("LlamaForCausalLM", dtype)
    return partial(in_a_padded_batch, model), lambda input_ids: model(input_ids[:1]).logits, inputs_for(model)


def merged_lora(dtype):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build("LlamaForCausalLM", dtype), config).eval()
    return copy.deepcopy(model).merge_and_unload(), model, inputs_for(model)


def folded_batch_norm(dtype):
    model = build("ResNetModel", attention="eager", embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    with torch.no_grad():
        for name, each in model.named_buffers():
            each.copy_(torch.rand(each.shape) + 0.5 if "var" in name else 0.1 * torch.randn(each.shape))
    folded = copy.deepcopy(model.to(dtype))
    for part in list(folded.modules()):
        if hasattr(part, "normalization"):
            part.convolution = torch.nn.utils.fuse_conv_bn_eval(part.convolution, part.normalization)
            part.normalization = torch.nn.Identity()
    return folded, model, inputs_for(model)


def flax_gpt2(model, epsilon=1e-5, approximate=True):
    """With Flax's own layers, which split the joined q, k and v."""
    import flax.linen as nn
    import jax.numpy as jnp

    dtype = getattr(jnp, str(model.dtype).removeprefix("torch."))
    weights = {name: jnp.asarray(each.float().numpy(), dtype) for name, each in model.transformer.state_dict().items()}

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            x = x + nn.MultiHeadDotProductAttention(4, name="attn")(nn.LayerNorm(epsilon, name="ln_1")(x), mask=mask)
            hidden = nn.gelu(nn.Dense(256, name="c_fc")(nn.LayerNorm(epsilon, name="ln_2")(x)), approximate)
            return x + nn.Dense(64, name="c_proj")(hidden)

    class Gpt2(nn.Module):
        @nn.compact
        def __call__(self, ids):
            tokens = nn.Embed(160, 64, name="wte")
            x = tokens(ids) + nn.Embed(1024, 64, name="wpe")(jnp.arange(ids.shape[1]))
            for at in range(3):
                x = Block(name=f"h{at}")(x, nn.make_causal_mask(ids))
            return tokens.attend(nn.LayerNorm(epsilon, name="ln_f")(x))

    def layer(prefix, kernel="kernel"):
        return {kernel: weights[f"{prefix}.weight"], "bias": weights[f"{prefix}.bias"]}

    params = {name: {"embedding": weights[f"{name}.weight"]} for name in ("wte", "wpe")} | {
        "ln_f": layer("ln_f", "scale")
    }
    for at in range(3):
        joined, out = layer(f"h.{at}.attn.c_attn"), layer(f"h.{at}.attn.c_proj")
        parts = zip(
            ("query", "key", "value"), *(jnp.split(joined[each], 3, -1) for each in ("kernel", "bias")), strict=True
        )
        attention = {name: {"kernel": w.reshape(64, 4, 16), "bias": b.reshape(4, 16)} for name, w, b in parts}
        params[f"h{at}"] = {
            "attn": {**attention, "out": {**out, "kernel": out["kernel"].reshape(4, 16, 64)}},
            **{name: layer(f"h.{at}.{name}", "scale") for name in ("ln_1", "ln_2")},
            **{name: layer(f"h.{at}.mlp.{name}") for name in ("c_fc", "c_proj")},
        }
    return lambda input_ids: Gpt2().apply({"params": params}, input_ids)


def in_jax(dtype):
    model = build("GPT2LMHeadModel", dtype)
    return flax_gpt2(model), model, inputs_for(model)


def compiled(dtype):
    model = build("LlamaForCausalLM", dtype, num_hidden_layers=1)
    return torch.compile(model), model, inputs_for(model)


PAIRS = {
    "Eager against SDPA attention": {name: partial(eager_against_sdpa, name) for name in ARCHITECTURES},
    "16 bits against float32": {name: partial(against_float32, name) for name in ARCHITECTURES},
    "A cached decode against a full pass": {
        name: partial(cached, name) for name in ("LlamaForCausalLM", "MistralForCausalLM", "GPT2LMHeadModel")
    },
    "Greedy generation, with and without a cache": {"Llama": generated},
    "A padded batch against one row": {"Llama": padded},
    "Merged against unmerged LoRA (PEFT)": {"Llama": merged_lora},
    "Folded batch norm": {"ResNet": folded_batch_norm},
    "Flax against PyTorch": {"GPT-2": in_jax},
    "torch.compile against eager": {"Llama": compiled},
}
