"""`torch.compile`, by default and with device graphs."""

from functools import partial
from importlib.util import find_spec

import torch
from torch._dynamo.utils import counters

from kit.architectures import batch_for, built
from kit.checking import examined
from kit.states import Skip

STEPS = 4  # chosen: device graphs are warmed up, recorded, and then replayed
WITH_INDUCTOR = ("cuda", "xpu", "mps", "cpu")


def _steps(bench, name, dtype, options, trains):
    model = built(name, bench, dtype).train(trains)
    compiled, batches = torch.compile(model, **options), [batch_for(model, bench, dtype) for _ in range(STEPS)]

    def program():
        results = []
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            model.zero_grad()
            with torch.set_grad_enabled(trains):
                loss = compiled(*batch)
            if trains:
                loss.backward()
            results.append(loss.detach().clone())  # the next replay overwrites it
        return results + [each.grad.clone() for each in model.parameters() if trains]

    return program


def _compiled(bench, name, dtype, mode=None, trains=True):
    has_inductor = bench.device.type in WITH_INDUCTOR
    if mode and not has_inductor:
        raise Skip(f"Inductor does not compile for {bench.device.type}")
    torch.compiler.reset()
    counters.clear()
    options = {"mode": mode} if has_inductor else {"backend": "aot_eager"}
    result = examined(partial(_steps, bench, name, dtype, options, trains))
    counted = {group: dict(counters[group]) for group in ("stats", "inductor")}
    if counted["stats"].get("unique_graphs") and not any("torch.compile" in row for row in result["report"]["ops"]):
        result["problems"].append("ulprit saw none of the compiled graphs")
    has_graphs = bench.device.type == "cuda" and not counted["inductor"].get("cudagraph_skips")
    notes = ["Inductor left out device graphs"] * (mode is not None and not has_graphs)
    return {**result, "options": options, "counters": counted, "notes": notes}


def cases(bench):
    if bench.device.type in ("cuda", "xpu") and not find_spec("triton"):
        raise Skip("Triton is not installed")
    compiled = partial(_compiled, bench)
    return {
        "decoder, reduce-overhead, inference": partial(compiled, "decoder", torch.float16, "reduce-overhead", False),
        "decoder, training": partial(compiled, "decoder", torch.bfloat16),
        "vit, reduce-overhead, training": partial(compiled, "vit", torch.float32, "reduce-overhead"),
    }
