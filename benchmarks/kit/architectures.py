"""Common architectures in plain PyTorch, with few layers. Each draws a batch of its own, and returns its loss."""

import torch
from torch import nn
from torch.nn import functional

HEAD = 64  # the usual size


def _cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class _DecoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(width // HEAD, 4)
        self.size, self.groups = width // self.heads, self.heads // 4
        self.first_norm, self.second_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, width + 2 * self.groups * self.size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up, self.down = (
            nn.Linear(width, width * 11 // 2, bias=False),
            nn.Linear(width * 11 // 4, width, bias=False),
        )

    def _rotated(self, x, start):
        half = self.size // 2
        places = torch.arange(start, start + x.shape[2], device=x.device, dtype=torch.float32)
        angles = places[:, None] * 10000.0 ** (-torch.arange(half, device=x.device, dtype=torch.float32) / half)
        cos, sin, (left, right) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)

    def forward(self, x, cache):
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (-1, self.size)).transpose(1, 2)
        q, k, v = heads.split([self.heads, self.groups, self.groups], 1)
        start = cache[0].shape[2] if cache else 0
        q, k = self._rotated(q, start), self._rotated(k, start)
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=not cache, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, up = self.up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up), (k, v)


class Decoder(nn.Module):
    """As Llama: RMS norm, rotary positions, four queries to a key, SwiGLU."""

    def __init__(self, width, words, layers, shape):
        super().__init__()
        self.words, self.shape = words, shape
        self.embedding, self.blocks = nn.Embedding(words, width), nn.ModuleList(map(_DecoderBlock, [width] * layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-5), nn.Linear(width, words, bias=False)

    def batch(self):
        return list(torch.randint(self.words, (2, *self.shape)))

    def logits(self, tokens, caches):
        x = self.embedding(tokens)
        for at, block in enumerate(self.blocks):
            x, caches[at] = block(x, caches[at])
        return self.head(self.norm(x))

    def forward(self, tokens, labels):
        return _cross_entropy(self.logits(tokens, [None] * len(self.blocks)), labels)

    def generate(self, tokens, count):
        """Top-k sampling with a KV cache. Gives each step's logits and tokens."""
        caches, results = [None] * len(self.blocks), []
        with torch.inference_mode():
            for _ in range(count):
                logits = self.logits(tokens, caches)[:, -1].float()
                best, places = logits.topk(50)
                tokens = places.gather(1, torch.multinomial(best.softmax(-1), 1))
                results += [logits, tokens]
        return results


def _encoder_layers(width, layers, **options):
    sizes = width, max(width // HEAD, 2), 4 * width
    return nn.ModuleList(
        nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True, **options) for _ in range(layers)
    )


class Encoder(nn.Module):
    """As BERT: learnt positions, a padding mask, dropout, tied embeddings, and a loss on some of the tokens."""

    def __init__(self, width, words, layers, shape):
        super().__init__()
        self.shape, self.norm, self.layers = shape, nn.LayerNorm(width), _encoder_layers(width, layers, dropout=0.1)
        self.embedding, self.positions = nn.Embedding(words, width, padding_idx=0), nn.Embedding(shape[1], width)
        for each in (self.embedding, self.positions):
            nn.init.normal_(each.weight, std=0.02)

    def batch(self):
        count, length = self.shape
        is_padding = torch.arange(length) >= torch.randint(length // 2, length, (count, 1))
        tokens = torch.randint(1, self.embedding.num_embeddings, self.shape).masked_fill(is_padding, 0)
        return [tokens, tokens.masked_fill(is_padding | (torch.arange(length) % 6 != 0), -100)]

    def forward(self, tokens, labels):
        x = self.embedding(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        x = functional.dropout(self.norm(x), 0.1, self.training)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=tokens == 0)
        return _cross_entropy(functional.linear(x, self.embedding.weight), labels)


class _Classifier(nn.Module):
    def __init__(self, features, classes, shape):
        super().__init__()
        self.shape, self.head = shape, nn.Linear(features, classes)

    def batch(self):
        count, side = self.shape
        return [torch.randn(count, 3, side, side), torch.randint(self.head.out_features, (count,))]

    def forward(self, images, labels):
        return _cross_entropy(self.head(self.features(images)), labels)


def _convolved(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.path = nn.Sequential(
            _convolved(inputs, outputs, 3, stride), nn.ReLU(True), _convolved(outputs, outputs, 3)
        )
        self.shortcut = _convolved(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return functional.relu(self.path(x) + self.shortcut(x))


class ResNet(_Classifier):
    """As ResNet-18, with one block in each stage."""

    def __init__(self, width, classes, stages, shape):
        super().__init__(width << stages - 1, classes, shape)
        stem = _convolved(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), _Residual(width, width, 1)
        blocks = (_Residual(width << at, 2 * width << at, 2) for at in range(stages - 1))
        self.features = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class VisionTransformer(_Classifier):
    """As ViT, with patches of 16 × 16 pixels."""

    def __init__(self, width, classes, layers, shape):
        super().__init__(width, classes, shape)
        self.patches, self.norm = nn.Conv2d(3, width, 16, 16), nn.LayerNorm(width)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn((shape[1] // 16) ** 2 + 1, width))
        self.layers = nn.Sequential(*_encoder_layers(width, layers, dropout=0.0, norm_first=True))

    def features(self, images):
        x = torch.cat([self.token.expand(len(images), -1, -1), self.patches(images).flatten(2).mT], 1)
        return self.norm(self.layers(x + self.positions))[:, 0]


class Lstm(nn.Module):
    """A language model."""

    def __init__(self, width, words, layers, shape):
        super().__init__()
        self.shape, self.embedding = shape, nn.Embedding(words, width)
        self.network, self.head = nn.LSTM(width, width, layers, batch_first=True), nn.Linear(width, words)

    def batch(self):
        return list(torch.randint(self.head.out_features, (2, *self.shape)))

    def forward(self, tokens, labels):
        return _cross_entropy(self.head(self.network(self.embedding(tokens))[0]), labels)


# Width, words or classes, depth, and a batch's shape: at an ordinary size, and for a rehearsal. All are chosen:
# the host judges each new call, so batches are small.
ARCHITECTURES = {
    "decoder": (Decoder, (768, 4096, 2, (2, 144)), (32, 64, 1, (2, 12))),
    "resnet": (ResNet, (64, 1000, 4, (2, 224)), (4, 10, 2, (2, 32))),
    "encoder": (Encoder, (768, 4096, 2, (2, 128)), (16, 64, 1, (2, 12))),
    "vit": (VisionTransformer, (768, 1000, 2, (2, 224)), (16, 10, 1, (2, 32))),
    "lstm": (Lstm, (256, 4096, 2, (4, 35)), (8, 64, 1, (2, 5))),
}


def built(name, bench, dtype=torch.float32):
    """Weights and batches are drawn on the CPU, so that a maintainer gets the same ones."""
    architecture, *sizes = ARCHITECTURES[name]
    return architecture(*bench.sized(*sizes)).to(bench.device, dtype)


def batch_for(model, bench, dtype=torch.float32):
    return [each.to(bench.device, dtype if each.is_floating_point() else None) for each in model.batch()]
