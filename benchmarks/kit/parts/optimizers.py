"""Fused and foreach optimizers under a GradScaler, with a step that overflows."""

from functools import partial

import torch
from torch import nn

from kit.checking import examined
from kit.training import trainer

LOSS_FACTORS = (1.0, 1e9, 1.0, 1.0)  # chosen: the second makes float16 gradients overflow, so that step is skipped


class _Regression(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x, factor):
        return nn.functional.mse_loss(self.layers(x).float(), x) * factor


def _training(bench, name, kind, **options):
    width = bench.sized(512, 16)
    model = _Regression(width).to(bench.device)
    optimizer = getattr(torch.optim, name)(model.parameters(), **{kind: True}, **options)
    step = trainer(model, optimizer, bench.device, torch.float16)
    batches = [(torch.randn(width // 4, width).to(bench.device), factor) for factor in LOSS_FACTORS]
    return lambda: [*(step(*batch) for batch in batches), *model.parameters()]


def cases(bench):
    options = {"AdamW": {}, "SGD": {"lr": 0.01, "momentum": 0.9}, "Adam": {"amsgrad": True, "weight_decay": 0.01}}
    return {
        f"{kind} {name}": partial(examined, partial(_training, bench, name, kind, **options[name]), f"_{kind}_")
        for name in options
        for kind in ("fused", "foreach")
    }
