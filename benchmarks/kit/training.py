"""A step of mixed-precision training, as PyTorch's recipe has it."""

import torch


def trainer(model, optimizer, device, dtype, **scaling):
    """A function from a batch to its loss. In float16 it takes a GradScaler."""
    scaler = torch.amp.GradScaler(device.type, enabled=dtype is torch.float16, **scaling)

    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            loss = model(*batch)
        scaler.scale(loss).backward()
        if optimizer.defaults.get("fused") is None:  # a fused one unscales the gradients itself
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step
