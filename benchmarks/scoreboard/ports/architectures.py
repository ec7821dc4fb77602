"""Small, randomly initialised models of the Transformers library, with inputs for them."""

import copy

import torch
import transformers

TEXT = {
    "vocab_size": 160,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
IMAGES = {**TEXT, "image_size": 32, "patch_size": 8}
PAIRED = {
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 96))
    },
    "vocab_size": 160,
    "d_model": 64,
    "init_std": 0.1,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
}
ARCHITECTURES = {
    "LlamaForCausalLM": GROUPED,
    "MistralForCausalLM": {**GROUPED, "sliding_window": 8},
    "Qwen2ForCausalLM": GROUPED,
    "Qwen3ForCausalLM": GROUPED,
    "GemmaForCausalLM": GROUPED,
    "PhiForCausalLM": TEXT,
    "GPT2LMHeadModel": {**TEXT, "bos_token_id": 0, "eos_token_id": 0},
    "GPTNeoXForCausalLM": TEXT,
    "MixtralForCausalLM": {**GROUPED, "num_local_experts": 4, "experts_implementation": "eager"},
    "OlmoeForCausalLM": {**TEXT, "num_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 0},
    "BertModel": TEXT,
    "BartModel": PAIRED,
    "WhisperModel": {**PAIRED, "num_mel_bins": 16, "max_source_positions": 20},
    "ViTModel": IMAGES,
    "Dinov2Model": IMAGES,
}


def build(name, dtype=torch.float32, attention="sdpa", **changes):
    """Norms and biases begin as ones and zeros, which would hide mistakes in them."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    config = kind.config_class(
        **{**ARCHITECTURES.get(name, {} if "ResNet" in name else GROUPED), **changes}, attn_implementation=attention
    )
    model = kind(config).eval()
    with torch.no_grad():
        for each in model.parameters():
            each.add_(0.1 * torch.randn_like(each) * (each.ndim == 1))
    return cast(model, dtype)


def cast(model, dtype):
    """As `from_pretrained` does, which leaves rotary frequencies in float32."""
    kept = {name: each for name, each in model.named_buffers() if "inv_freq" in name}
    model.to(dtype)
    for name, each in kept.items():
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, each)
    return model


def with_eager_attention(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return twin


def inputs_for(model, length=24):
    draws = torch.Generator().manual_seed(1)
    ids = torch.randint(1, 160, (2, length), generator=draws)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32, generator=draws).to(model.dtype)}
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(2, 16, 40, generator=draws).to(model.dtype), "decoder_input_ids": ids}
    return {"input_ids": ids}
