"""Training steps of real architectures at ordinary widths. Further layers would only repeat the same calls."""

import torch
import transformers as hf
from torch import nn

DECODER = {"num_hidden_layers": 2, "hidden_size": 4096, "intermediate_size": 14336, "use_cache": False}
DECODER |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def _ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


def _text(model, *shape, **more):
    return model, lambda: model(input_ids=_ids(*shape), labels=_ids(*shape), **more).loss


def _images(model, batch):
    return model, lambda: model(pixel_values=torch.zeros(batch, 3, 224, 224), labels=_ids(batch)).loss


def llama():
    return _text(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=128256, **DECODER)), 4, 2048)


def mixtral():
    config = hf.MixtralConfig(**DECODER)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    return _text(model, 4, 2048)


def bert():
    return _text(hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=2)), 32, 512, attention_mask=_ids(32, 512))


def vit():
    return _images(hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=2, num_labels=1000)), 256)


def resnet():
    return _images(hf.ResNetForImageClassification(hf.ResNetConfig(depths=[2] * 4, num_labels=1000)), 256)


def convnext():
    return _images(hf.ConvNextForImageClassification(hf.ConvNextConfig(depths=[1] * 4, num_labels=1000)), 128)


def whisper():
    sizes = {"layers": 2, "attention_heads": 12, "ffn_dim": 3072}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(d_model=768, use_cache=False, **both))
    return model, lambda: model(input_features=torch.zeros(16, 80, 3000), labels=_ids(16, 448)).loss


def lstm():
    words, size, steps, batch = 33278, 650, 35, 64
    layers = nn.Embedding(words, size), nn.LSTM(size, size, 2), nn.LSTMCell(size, size), nn.Linear(size, words)
    embedding, network, cell, head = layers

    def loss():
        y, _ = network(nn.functional.dropout(embedding(_ids(steps, batch))))
        return nn.functional.cross_entropy(head(y + cell(y[-1])[0]).flatten(0, 1), _ids(steps * batch))

    return nn.ModuleList(layers), loss


def decoder_blocks():
    """torch.nn's layers that the models above lack, as in the decoders of diffusion and speech models."""
    image = nn.Sequential(
        nn.Conv2d(4, 320, 3, padding=1),
        nn.GroupNorm(32, 320),
        nn.SiLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(320, 320, 3, padding=1, groups=32),
        nn.ConvTranspose2d(320, 128, 4, 2, 1),
        nn.GroupNorm(32, 128),
        nn.Conv2d(128, 3, 3, padding=1),
    )
    sequence = nn.Sequential(nn.RMSNorm(4096), nn.Linear(4096, 4096))

    def loss():
        pixels = image(torch.zeros(8, 4, 128, 128))
        return (
            nn.functional.mse_loss(pixels, pixels.detach())
            + sequence(torch.zeros(4, 2048, 4096).requires_grad_()).mean()
        )

    return nn.ModuleList([image, sequence]), loss


# The function that builds each, and what it is.
PROGRAMS = {
    llama: "Llama 3 8B with grouped queries, 4 × 2048 tokens",
    mixtral: "Mixtral 8x7B with grouped products, 4 × 2048 tokens",
    bert: "BERT base, 32 × 512 tokens",
    vit: "ViT base, 256 images",
    resnet: "ResNet-50, 256 images",
    convnext: "ConvNeXt tiny, 128 images",
    whisper: "Whisper small, 16 clips of 30 s",
    lstm: "an LSTM of 2 × 650 units, 64 × 35 tokens",
    decoder_blocks: "group norm, grouped and transposed convolutions on 8 × 512² pixels; RMS norm",
}


def train(model, loss, dtype):
    """One step under autocast to that dtype, if it has 16 bits. float16 takes a GradScaler and a fused optimizer."""
    is_scaled = dtype is torch.float16
    optimizer = torch.optim.AdamW(model.parameters(), **{"fused" if is_scaled else "foreach": True})
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    with torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2):
        value = loss()
    scaler.scale(value).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
