"""Programs as they are really written: each is checked or listed as unchecked, and none changes."""

import copy
import multiprocessing
import random
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checking import accusations, checked, checked_with
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ulprit.simulator import faults


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 4))


def gradients(model, loss):
    loss.backward()
    return [loss, *(parameter.grad for parameter in model.parameters())]


def training(device="cpu"):
    model = network().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(5, 8).to(device)), torch.randint(4, (5,)).to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [parameter.cpu() for parameter in copy.deepcopy(model).parameters()]


def training_on_the_simulated_device():
    return training("sim")


def autocast():
    model = network()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(5, 8)).square().mean()
    return gradients(model, loss)


@torch.library.custom_op("programs::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return (x.mH @ x).conj() * 2


def custom_op_using_autocast_and_conjugates():
    with torch.autocast("cpu", torch.bfloat16):
        return gram(torch.randn(4, 4)), gram(torch.randn(4, 4, dtype=torch.complex64))


def inference_mode():
    model, layer = network().eval(), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.inference_mode():
        x = torch.randn(6, 5, 8).transpose(0, 1)
        return model(x), layer(x), nn.functional.conv1d(x, torch.randn(3, 6, 2)), torch.einsum("abc,abd->cd", x, x)


def strided_linear_under_inference_mode():
    layer, x = nn.Linear(40, 30), torch.randn(3, 2, 40).transpose(0, 1)
    with torch.inference_mode():
        return layer(x)


def composite_overloads_named_like_a_rule():
    x = torch.randn(1, 2, 5, 5)
    with torch.inference_mode():
        resized = [nn.functional.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bicubic")]
        return resized, x.var(1, False, True), x.std(False), torch.var_mean(x, 2, False)


def checkpointing():
    model, x = network(), torch.randn(5, 8, requires_grad=True)
    return [gradients(model, checkpoint(model, x, use_reentrant=reentrant).sum()) for reentrant in (False, True)]


def function_transforms():
    x, weight = torch.randn(3, 4), torch.randn(4, 4)

    def f(row):
        return (weight @ row).tanh().sum()

    return torch.vmap(torch.func.grad(f))(x), torch.func.jvp(f, (x[0],), (x[1],)), torch.func.hessian(f)(x[0])


def double_backward():
    x = torch.randn(5, requires_grad=True)
    (slope,) = torch.autograd.grad(x.sigmoid().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def straight_through_estimator():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round() * 2)
        backward = staticmethod(lambda ctx, gradient: gradient)

    x = torch.randn(5, requires_grad=True)
    return torch.autograd.grad((Round.apply(x) + x.detach() * x).sum(), x)


def threads_sharing_a_buffer():
    buffer = torch.zeros(4, 100)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: [buffer[row].add_(row) for _ in range(10)], range(4)))
    return buffer


def wrapper_subclass():
    pair = TwoTensor(torch.randn(3), torch.randn(3)).sin() * 2
    return pair.a, pair.b


def function_subclass():
    class Tagged(torch.Tensor):
        pass

    return (torch.randn(3).as_subclass(Tagged) * 2).exp()


def meta_then_real():
    with torch.device("meta"):
        model = network()
        model(torch.ones(2, 8))
    model.to_empty(device="cpu").load_state_dict(network().state_dict())
    return model(torch.ones(2, 8))


def another_mode():
    with FlopCounterMode(display=False) as counter:
        product = torch.randn(8, 8) @ torch.randn(8, 8)
    return product, torch.tensor(counter.get_total_flops())


def traced():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.jit.trace(network().eval(), torch.randn(2, 8))
    return module(torch.randn(2, 8))


def resizing_an_output():
    out = torch.ones(2) + 1
    out.resize_(0)
    return torch.add(torch.ones(5000), 1, out=out)


def conjugates_and_overlaps():
    z = torch.randn(4, 4, dtype=torch.complex64)
    return z.mH @ z, z.conj().imag * 2, z.real.expand(3, 4, 4).sum(0), z.mul_(z)


def sparse():
    table = nn.Embedding(5, 3, sparse=True)
    table(torch.tensor([1, 1, 2])).sum().backward()
    return table.weight.grad.to_dense(), torch.eye(3).to_sparse_csr() @ torch.ones(3, 2)


def nested():
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    return [(torch.nested.nested_tensor(rows, layout=layout) * 2).unbind() for layout in (torch.strided, torch.jagged)]


def padded_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    with torch.no_grad():
        return encoder(torch.randn(2, 4, 8), src_key_padding_mask=torch.arange(4) >= torch.tensor([[4], [2]]))


def quantized():
    return torch.quantize_per_tensor(torch.randn(4), 0.1, 0, torch.qint8).dequantize()


def condition():
    return torch.cond(torch.tensor(True), lambda x: x.sin(), lambda x: x.cos(), (torch.randn(3),))


def exported():
    return torch.export.export(network().eval(), (torch.randn(2, 8),)).module()(torch.randn(2, 8))


FULLY_CHECKED = [
    *(training, training_on_the_simulated_device, autocast, inference_mode, checkpointing, function_transforms),
    *(double_backward, straight_through_estimator, threads_sharing_a_buffer, wrapper_subclass, function_subclass),
    *(meta_then_real, another_mode, traced, resizing_an_output, conjugates_and_overlaps),
    *(composite_overloads_named_like_a_rule, strided_linear_under_inference_mode),
]
PARTLY_CHECKED = {
    custom_op_using_autocast_and_conjugates: "custom op",
    sparse: "sparse",
    nested: "nested",
    padded_encoder: "nested",
    quantized: "quantized",
    condition: "higher-order",
}


def outcome(program):
    """The program's results, and the state of every random stream after it."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    results = [each.detach().as_subclass(torch.Tensor).resolve_conj() for each in tree_leaves(program())]
    return [*results, torch.get_rng_state(), torch.tensor([np.random.random(), random.random()], dtype=torch.float64)]


def same_outcome_under_the_check(program):
    expected, got = outcome(program), []
    report = checked(lambda: got.extend(outcome(program)))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert not accusations(report), str(report)
    return report


@pytest.mark.parametrize("program", FULLY_CHECKED)
def test_program_is_unchanged_and_fully_checked(program):
    report = same_outcome_under_the_check(program)
    assert report.coverage.checked and not report.findings, str(report)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("program", "reason"), PARTLY_CHECKED.items())
def test_program_is_unchanged_and_its_gaps_are_listed(program, reason):
    report = same_outcome_under_the_check(program)
    assert any(reason in finding.summary for finding in report.findings), str(report)
    assert all(finding.kind != "check-failed" for finding in report.findings), str(report)


def test_export_is_unchanged():
    assert same_outcome_under_the_check(exported).coverage.checked


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
def test_compiled_code_really_runs_and_is_judged():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: (x.half().float() * 3, torch.compiler.is_compiling()))
    x, results = torch.randn(8), []
    report = checked(lambda: results.extend(compiled(x) for _ in range(3)))
    assert all(was_compiled and torch.equal(result, compiled(x)[0]) for result, was_compiled in results)
    assert not report.findings and report.coverage.references == {"function": 3}


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "context",
    [
        in_a_thread,
        lambda work: torch.inference_mode()(work)(),
        lambda work: checkpoint(lambda x: x * work().cpu(), torch.ones(3, requires_grad=True), use_reentrant=False),
        lambda work: torch.func.grad(lambda x: (x * work().cpu()).sum())(torch.ones(3)),
    ],
    ids=["thread", "inference_mode", "checkpoint", "grad"],
)
def test_fault_is_found_in(context):
    x = torch.randn(3).to("sim")
    report = checked_with({"exp": faults.scaled(1.01)}, context, lambda: x.exp())
    assert [finding.op for finding in accusations(report)] == ["aten.exp.default"]


def test_earlier_threads_and_other_processes_are_listed():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert [finding.op for finding in checked(torch.ones, 1).findings] == ["threading.Thread"]
    process = multiprocessing.get_context("fork").Process(target=int)
    assert [finding.op for finding in checked(process.start).findings] == ["multiprocessing.Process"]
    process.join()


def test_the_simulated_device_takes_numbers_where_a_kernel_wants_tensors():
    for x in torch.arange(8) + 2**24, torch.tensor(7, dtype=torch.uint8):
        for function in (
            lambda x: x % 3,
            lambda x: 1 << (x & 1),
            lambda x: x.int() ^ 0x9E3779B9,
            lambda x: x.fmod(2.5),
            lambda x: torch.xlogy(x, 2),
            lambda x: torch.remainder(x, 3, out=torch.zeros_like(x)),
        ):
            torch.testing.assert_close(function(x.to("sim")).cpu(), function(x), rtol=0, atol=0)


def test_a_mode_beneath_the_check_still_gets_a_subclass_first():
    from torch.testing._internal.two_tensor import TwoTensor
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(type(args[0]))
            return op(*args, **(kwargs or {}))

    x = TwoTensor(torch.randn(3), torch.randn(3))
    with Noting():
        report = checked(x.sin)
    assert seen[0] is TwoTensor and report.coverage.checked == 2 and not report.findings, str(report)
