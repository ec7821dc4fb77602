"""Seeded programs: chains of steps, each of which keeps the shape [batch, tokens, width]."""

import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 8


def written_through_a_view(x):
    x = x.clone()
    x[:, 1:].mul_(0.5)
    x[0, 0] = 1
    return x


def filled_in_parts(x):
    out = torch.empty_like(x)
    out[..., :3], out[..., 3:] = x[..., :3].sin(), x[..., 3:]
    return out


def padded_with_unwritten_rows(x):
    padded = x.new_empty(len(x) + 2, *x.shape[1:])
    padded[: len(x)] = x
    return padded.tanh()[: len(x)]


def into_a_buffer_of_another_size(x):
    return x + torch.add(x.detach(), 1, out=x.new_zeros(1))


def conjugated(x):
    z = torch.complex(x.float(), x.float().flip(-1))
    return (z @ (z.mH @ z)).conj().imag.tanh().to(x.dtype)


def refused(x):
    if torch.jit.is_tracing():  # the tracer crashes after an error, with or without the check
        return x
    try:
        return x.index_select(1, torch.tensor([99]))
    except (IndexError, RuntimeError) as error:
        return x + len(type(error).__name__)


def well_conditioned(x):
    return x.mT @ x + torch.eye(WIDTH, dtype=x.dtype)


class Tagged(torch.Tensor):
    pass


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)
    jvp = staticmethod(lambda ctx, tangent: tangent * 2)


@torch.library.custom_op("unchanged::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.mT @ x).tanh()


FUNCTIONS = {
    "gelu": F.gelu,
    "scalars": lambda x: (2 - x * 3) / 7 + 2 / (1 + x**2),
    "softmax": lambda x: x.softmax(-1),
    "logsumexp": lambda x: x - x.logsumexp(1, keepdim=True),
    "scan": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort(-1).values,
    "top_k": lambda x: x.masked_fill(x < x.topk(3).values[..., -1:], 0),
    "gather": lambda x: x.gather(-1, x.argsort(-1)),
    "index": lambda x: x[:, torch.arange(x.shape[1]).flip(0)],
    "scatter_add": lambda x: x.scatter_add(-1, (x > 0).long(), x),
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "expanded": lambda x: x[:1].expand_as(x),
    "cat": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "noise": lambda x: x + torch.randn_like(x) * torch.rand(()),
    "einsum": lambda x: torch.einsum("btd,bsd,bse->bte", x, x, x).tanh(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0],
    "attention_with_dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2),
    "cdist": lambda x: x * torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist").mean(-1, keepdim=True),
    "cosine": lambda x: x * F.cosine_similarity(x, x.roll(1, 1), -1)[..., None],
    "pinverse": lambda x: x @ torch.pinverse(well_conditioned(x)),
    "pinv": lambda x: x @ torch.linalg.pinv(well_conditioned(x)),
    "solve": lambda x: torch.linalg.solve(well_conditioned(x), x.mT).mT,
    "matrix_exp": lambda x: x @ torch.matrix_exp(-well_conditioned(x) / 64),
    "spectral_norm": lambda x: x / torch.linalg.matrix_norm(x, 2, keepdim=True),
    "eigenvalues": lambda x: x + torch.linalg.eigvalsh(well_conditioned(x))[:, None].log(),
    "prod": lambda x: x * x.sigmoid().prod(-1, keepdim=True),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5),
    "interpolate": lambda x: F.avg_pool1d(F.interpolate(x, scale_factor=2, mode="linear"), 2),
    "cross_entropy": lambda x: x + F.cross_entropy(x.mT, x.argmin(-1), label_smoothing=0.1),
    "one_hot": lambda x: x * F.one_hot(x.argmax(-1), WIDTH),
    "item": lambda x: x / (1 + x.abs().max().item()),
    "std_of_one": lambda x: x + x[:1].detach().std(0).nan_to_num(),
    "subclass": lambda x: Tagged(x.float()).exp().as_subclass(torch.Tensor).log1p().to(x.dtype),
    "function": Doubled.apply,
    "custom_op": lambda x: x + gram(x.detach()),
    **{
        each.__name__: each
        for each in (
            *(written_through_a_view, filled_in_parts, padded_with_unwritten_rows, into_a_buffer_of_another_size),
            *(conjugated, refused),
        )
    },
}


class Step(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(self.inner, x)


def over_channels(inner):
    return Step(lambda layer, x: layer(x.mT).mT, inner)


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "bilinear": lambda: Step(lambda layer, x: layer(x, x), nn.Bilinear(WIDTH, WIDTH, WIDTH)),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "rms_norm": lambda: nn.RMSNorm(WIDTH),
    "batch_norm": lambda: over_channels(nn.BatchNorm1d(WIDTH)),
    "group_norm": lambda: over_channels(nn.GroupNorm(2, WIDTH)),
    "convolution": lambda: over_channels(nn.Conv1d(WIDTH, WIDTH, 3, padding=1, padding_mode="reflect")),
    "transposed_convolution": lambda: over_channels(nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "dropout": lambda: nn.Dropout(0.3),
    "prelu": lambda: nn.PReLU(),
    "embedding": lambda: Step(lambda table, x: x + table(x.argmax(-1)), nn.Embedding(WIDTH, WIDTH)),
    "lstm": lambda: Step(lambda layer, x: layer(x)[0], nn.LSTM(WIDTH, WIDTH, batch_first=True)),
    "gru": lambda: Step(lambda layer, x: layer(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True),
}
STEPS = {**LAYERS, **{name: lambda function=function: Step(function) for name, function in FUNCTIONS.items()}}


def steps_of(seed):
    draws = random.Random(seed)
    return [draws.choice(list(LAYERS)), *draws.sample(list(STEPS), draws.randint(1, 3))]


def generated(seed, steps=None):
    """A model and its input."""
    draws = random.Random(-seed)
    torch.manual_seed(seed)
    dtype = draws.choice([torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16])
    model = nn.Sequential(*(STEPS[name]() for name in steps or steps_of(seed))).to(dtype).train(draws.random() < 0.6)
    batch, tokens = draws.choice([2, 3]), draws.choice([2, 5, 30])
    x = torch.randn(batch, tokens, WIDTH) if draws.random() < 0.7 else torch.randn(tokens, batch, WIDTH).transpose(0, 1)
    return model, x.to(dtype)
