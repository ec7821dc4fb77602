"""Needs a CUDA or ROCm device."""

import threading
import time

import pytest
import torch
from checking import accusations, checked
from torch import nn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_training_step_has_no_bug(dtype):
    convolution = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2))
    model = nn.ModuleList(
        [convolution, nn.TransformerEncoderLayer(64, 4, dropout=0, batch_first=True), nn.LSTM(64, 32)]
    )
    model.to("cuda", dtype)

    def step():
        features = model[0](torch.randn(4, 3, 18, 18).to("cuda", dtype)).mT
        model[2](model[1](features))[0].square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()

    report = checked(step)
    assert report.verdict != "bug" and report.coverage.percent > 95, str(report)


def test_tf32_is_imprecise_and_its_switch_is_named():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no TF32")
    a = torch.randn(512, 512, device="cuda")
    torch.set_float32_matmul_precision("high")
    try:
        [finding] = checked(torch.mm, a, a.T.clone()).findings
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (finding.verdict, finding.bits_lost) == ("imprecise", 13)
    assert "cuda.matmul" in finding.switches[0]


def test_replaying_draws_does_not_make_an_rnn_draw_a_new_seed():
    network, x = nn.LSTM(16, 16, 2, dropout=0.5).cuda(), torch.randn(32, 2, 16, device="cuda")

    def program(draws):
        torch.manual_seed(0)
        for _ in range(3):
            y = network(x)[0].transpose(0, 1)[None]
            nn.functional.scaled_dot_product_attention(y, y, y, dropout_p=0.1)
        draws.append(torch.rand(4, device="cuda").tolist())

    program(draws := [])
    checked(program, draws)
    assert draws[0] == draws[1]


def test_side_stream_and_asynchronous_copy():
    def program():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.randn(2048, 2048, device="cuda").exp().to("cpu", non_blocking=True)

    assert not accusations(checked(program))


def test_graph_capture_goes_through_and_is_listed():
    x, graph, results = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), []

    def program():
        with torch.cuda.graph(graph):
            results.append(x * 2)
        graph.replay()

    assert "not-observable" in [finding.kind for finding in checked(program).findings]
    assert results[0].tolist() == [2] * 8


def test_downloads_that_land_while_the_host_works_beside_them():
    host, x = torch.zeros(2, 2**20).pin_memory(), torch.randn(2**20, device="cuda")

    def program():
        for step in range(300):
            host[step % 2].copy_(x + step, non_blocking=True)
            host[1 - step % 2].sigmoid_()
            torch.cuda.synchronize()

    assert not accusations(checked(program))


def test_a_fresh_buffer_keeps_what_a_side_stream_writes():
    source, side, results = torch.arange(4.0).pin_memory(), torch.cuda.Stream(), []

    def program():
        torch.cuda._sleep(10**8)
        results.append(torch.empty(4, device="cuda"))
        with torch.cuda.stream(side):
            results[0].copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    checked(program)
    assert results[0].tolist() == source.tolist()


def test_graph_capture_goes_through_beside_a_thread():
    x, graph, results = torch.randn(1024, 1024, device="cuda"), torch.cuda.CUDAGraph(), []

    def load():
        for _ in range(15):
            torch.randn(64).exp()
            time.sleep(0.1)

    def program():
        for _ in range(150):
            x.tanh()
        with torch.cuda.graph(graph):
            results.append(x.tanh())
            loader = threading.Thread(target=load)
            loader.start(), loader.join()
        graph.replay()

    assert not accusations(checked(program)) and torch.equal(results[0], x.tanh())
