"""The ways in which PyTorch can run a model. Each takes the model and its input, and returns what it has made."""

import copy
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch.distributed as dist
import torch.fx.experimental.proxy_tensor
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode


def with_gradients(model, y):
    y.float().square().mean().backward()
    return y, [each.grad for each in model.parameters()], list(model.buffers())


def training(model, x, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        optimizer.zero_grad()
        with_gradients(model, model(x))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return list(model.parameters())


def within(context):
    def mode(model, x):
        with context():
            return model(x)

    return mode


def autocast(model, x, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        y = model(x)
    return with_gradients(model, y)


@contextmanager
def autocast_and_inference():
    with torch.inference_mode(), torch.autocast("cpu"):
        yield


def backward_under_autocast(model, x):
    with torch.autocast("cpu"):
        return with_gradients(model, model(x))


def checkpointed(model, x, **options):
    return with_gradients(model, checkpoint(model, x.requires_grad_(), **options))


def saving_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE


def double_backward(model, x):
    [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return with_gradients(model, slope)


def forward_mode(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


def functional_gradient(model, x):
    return torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x).sum())(
        dict(model.named_parameters())
    )


def traced(model, x):
    module = torch.jit.trace(model, x)
    return [module(x) for _ in range(3)]


def frozen(model, x):
    module = torch.jit.freeze(torch.jit.trace(model.eval(), x, check_trace=False))
    return [module(x) for _ in range(3)]


def compiled(model, x):
    torch.compiler.reset()
    return with_gradients(model, torch.compile(model, backend="aot_eager")(x))


def fake(model, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        y = model(mode.from_tensor(x))
    return repr(y), y.stride()


def wrapped(model, x):
    y = model(TwoTensor(x, x + 1))
    return y.a, y.b


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        return with_gradients(model, model(x)), counter.get_total_flops()


def hooked(model, x):
    seen = []
    model[0].register_forward_hook(lambda module, args, y: y * 2)
    model[0].register_full_backward_hook(lambda module, below, above: seen.append(above))
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.sum()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.shape) or t.detach().clone(), lambda t: t):
        return with_gradients(model, model(x.requires_grad_())), seen


def in_a_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(autocast, model, x).result()


def saved_and_copied(model, x):
    torch.save(model.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return twin(x)


@cache
def _lazy_backend():
    import torch._lazy.ts_backend

    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "Lazy"):  # it may be done only once
        torch._lazy.ts_backend.init()


def lazy(model, x):
    """Without dropout: a plain run draws anew whenever a part of the graph is read, which no check can imitate."""
    _lazy_backend()
    with torch.no_grad():
        return model.eval().to("lazy")(x.to("lazy")).cpu()


def sharded(model, x):
    """On the ranks of torchrun, or else on one."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with tempfile.NamedTemporaryFile() as store:
        is_alone = not dist.is_initialized()
        if is_alone:
            dist.init_process_group("gloo", store=dist.FileStore(store.name, 1), rank=0, world_size=1)
        try:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for part in (model[0], model):
                fully_shard(part, mesh=mesh)
            return [each.to_local() for each in training(model, x + dist.get_rank())]
        finally:
            if is_alone:
                open(store.name, "a").close()  # noqa: PTH123
                dist.destroy_process_group()


MODES = {
    "backward": lambda model, x: with_gradients(model, model(x)),
    "training": training,
    "foreach": partial(training, foreach=True),
    "no_grad": within(torch.no_grad),
    "inference_mode": within(torch.inference_mode),
    "autocast": autocast,
    "autocast_float16": partial(autocast, dtype=torch.float16),
    "autocast_and_inference": within(autocast_and_inference),
    "backward_under_autocast": backward_under_autocast,
    "checkpoint": partial(checkpointed, use_reentrant=False),
    "reentrant_checkpoint": partial(checkpointed, use_reentrant=True),
    "selective_checkpoint": partial(
        checkpointed, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, saving_products)
    ),
    "double_backward": double_backward,
    "forward_mode": forward_mode,
    "vmap": lambda model, x: torch.vmap(model, randomness="different")(torch.stack([x, x + 1])),
    "grad": functional_gradient,
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),)),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
    "trace": traced,
    "freeze": frozen,
    "fx": lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "compile": compiled,
    "meta": lambda model, x: model.to("meta")(x.to("meta")),
    "fake": fake,
    "wrapper_subclass": wrapped,
    "another_mode": counted,
    "default_device": within(partial(torch.device, "cpu")),
    "anomaly_detection": within(partial(torch.autograd.set_detect_anomaly, True)),
    "hooks": hooked,
    "thread": in_a_thread,
    "saved_and_copied": saved_and_copied,
    "lazy": lazy,
    "fsdp2": sharded,
}
