"""The program that scoreboard/differences.py traces. Its argument names a model."""

import ctypes
import os
import subprocess
import sys
import tempfile

import numpy as np
import torch
from torch.nn import functional

UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}[os.uname().machine]


def drawn(*shape):
    """The first rows are the same whatever their number."""
    return torch.from_numpy(np.random.default_rng(shape[1:]).random(shape, np.float32) - np.float32(0.4))


def start_the_workers():
    torch.ones(2**20).neg()


def round_up_in_the_workers():
    ctypes.CDLL(None).fesetround(UPWARD)
    if "TRACED_IS_MENDED" not in os.environ:
        start_the_workers()
    ctypes.CDLL(None).fesetround(0)


def load_a_fast_math_library():
    """Newer compilers link the start-up code that sets the flags only where they are asked to."""
    with tempfile.TemporaryDirectory() as folder:
        start_up = subprocess.check_output(["cc", "-print-file-name=crtfastmath.o"], text=True).strip()
        command = ["cc", "-shared", "-fPIC", "-ffast-math", start_up, "-x", "c", "-", "-o", f"{folder}/fast.so"]
        subprocess.run(command, input=b"int answer;", check=True)
        ctypes.CDLL(f"{folder}/fast.so")
    if "TRACED_IS_MENDED" in os.environ:
        torch.set_flush_denormal(False)


def small(rows):
    drawn(300, 1000) + drawn(1000)
    torch.from_numpy(np.arange(1, 65, dtype=np.int32) << 23).view(torch.float32) * 2.0**-10
    functional.linear(drawn(rows, 768), drawn(256, 768), drawn(256))
    drawn(8, 1000).softmax(1)
    filters = drawn(8, 3, 3, 3).requires_grad_()
    functional.conv2d(drawn(16, 3, 20, 20), filters).backward(drawn(16, 8, 18, 18))
    torch.manual_seed(0)
    torch.randn(1000)


def language(rows, length=48):
    from transformers import AutoModelForCausalLM

    tokens = torch.from_numpy(np.random.default_rng(0).integers(50_000, size=(rows, length)))
    with torch.no_grad():
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")(tokens).logits.argmax(-1)


def vision(rows, with_gradient=False):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").requires_grad_(with_gradient)
    scores = model(drawn(2 * rows, 3, 96, 96)).logits
    scores.sum().backward() if with_gradient else scores.argmax(-1)


MODELS = {
    "small": small,
    "distilgpt2": language,
    "distilgpt2, one token": lambda rows: language(rows, 1),
    "resnet-50": vision,
    "resnet-50 gradient": lambda rows: vision(rows, with_gradient=True),
}

if "TRACED_ROUNDS_UP" in os.environ:
    round_up_in_the_workers()
if "TRACED_FAST_MATH" in os.environ:
    load_a_fast_math_library()
start_the_workers()
MODELS[sys.argv[1]](int(os.environ.get("TRACED_ROWS", 1)))
