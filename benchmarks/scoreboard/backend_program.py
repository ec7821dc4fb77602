"""`python backend_program.py DEVICE MODEL DTYPE` trains a small model on a lazy device, or runs it on torchax.

It prints the bits of what it gets.
"""

import hashlib
import sys

import torch
from torch import nn


def perceptron():
    layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10)
    return nn.Sequential(*layers), torch.randn(16, 32)


def with_dropout():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)), torch.randn(16, 32)


def convolutional():
    features = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)), torch.randn(4, 3, 8, 8)


def transformer():
    block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), block, nn.Flatten(), nn.Linear(32 * 6, 10)), torch.randint(50, (16, 6))


MODELS = {each.__name__: each for each in (perceptron, with_dropout, convolutional, transformer)}


def started(device):
    """Returns what ends a step."""
    if device == "lazy":
        from torch._lazy import mark_step, ts_backend

        ts_backend.init()
        return mark_step
    if device == "xla":
        import torch_xla

        torch_xla.manual_seed(0)
        return torch_xla.sync
    import torchax

    torchax.enable_globally()
    return None


def trained(model, x, end_step, steps=3):
    labels, optimizer = (torch.arange(len(x)) % 10).to(x.device), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        end_step()
    return [each.detach() for each in model.parameters()]


def main(device, name, dtype):
    torch.manual_seed(0)
    model, x = MODELS[name]()
    model, x = model.to(getattr(torch, dtype)), x.to(getattr(torch, dtype)) if x.is_floating_point() else x
    end_step = started(device)
    model, x = model.to(device), x.to(device)
    with torch.set_grad_enabled(end_step is not None):
        results = trained(model, x, end_step) if end_step else [model.eval()(x)]
    print(hashlib.sha256(repr([each.to("cpu").tolist() for each in results]).encode()).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
