"""Whole architectures: forward and backward in each dtype, and training under autocast."""

from functools import partial

import torch

from kit.architectures import batch_for, built
from kit.checking import examined
from kit.training import trainer

STEPS, TOKENS = 2, 8  # chosen: the host judges the first, and the device screens the others


def _gradients(bench, name, dtype):
    model = built(name, bench, dtype)
    batches = [batch_for(model, bench, dtype) for _ in range(STEPS)]

    def program():
        losses = []
        for batch in batches:
            model.zero_grad()
            losses.append(model(*batch))
            losses[-1].backward()
        return [*losses, *(each.grad for each in model.parameters()), *model.buffers()]

    return program


def _generation(bench, dtype):
    model = built("decoder", bench, dtype).eval()
    return partial(model.generate, batch_for(model, bench)[0][:, :32], bench.sized(TOKENS, 3))


def _in_one_dtype(dtype, order, bench, tf32=False):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    programs = {"generation": partial(_generation, bench, dtype)}
    programs |= {name: partial(_gradients, bench, name, dtype) for name in order.split()}
    return {name: partial(examined, prepare) for name, prepare in programs.items()}


# Each begins with another model, so that a slow host still gets to all of them.
bfloat16 = partial(_in_one_dtype, torch.bfloat16, "decoder lstm encoder resnet vit")
tf32 = partial(_in_one_dtype, torch.float32, "resnet lstm vit decoder encoder", tf32=True)
float32 = partial(_in_one_dtype, torch.float32, "encoder lstm resnet vit decoder")
float16 = partial(_in_one_dtype, torch.float16, "vit lstm decoder encoder resnet")


def _training(bench, name, dtype, make_optimizer):
    model = built(name, bench)
    model = model.to(memory_format=torch.channels_last) if name == "resnet" else model
    step = trainer(model, make_optimizer(model.parameters()), bench.device, dtype, init_scale=2.0**10)
    batches = [batch_for(model, bench) for _ in range(STEPS)]
    return lambda: [*(step(*batch) for batch in batches), *model.parameters(), *model.buffers()]


def autocast(bench):
    runs = [
        ("decoder", "bfloat16", partial(torch.optim.AdamW, fused=True)),
        ("resnet", "float16", partial(torch.optim.SGD, lr=0.01, momentum=0.9)),
        ("encoder", "float16", torch.optim.AdamW),
        ("vit", "bfloat16", torch.optim.AdamW),
        ("lstm", "float16", torch.optim.Adam),
    ]
    return {
        f"{name}, {dtype}": partial(examined, partial(_training, bench, name, getattr(torch, dtype), optimizer))
        for name, dtype, optimizer in runs
    }
