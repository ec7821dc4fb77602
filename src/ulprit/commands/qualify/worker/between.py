"""What takes more than one device: transfers, a split product, and collectives."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch import distributed

from ulprit.commands.qualify.worker.draw import Draw
from ulprit.commands.qualify.worker.recipes.recipe import ALL_FLOATS, Recipe
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, read, to_tensor
from ulprit.judging.problems import exactly, without_rounding
from ulprit.numerics.formats import Array
from ulprit.verdicts import Judgement, Kind, Word

COLLECTIVE_SECONDS = 30  # chosen: the wait for the other ranks
COLLECTIVE_LENGTHS = (1, 1025, 2**16 + 9, 2**20 + 1)  # chosen: just past the sizes at which buffers are cut
MOST_GATHERED = 2**24  # chosen: elements from all ranks together


class Collective(Word):
    ALL_REDUCE = "all_reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"


def recipes_between(devices: Sequence[torch.device]) -> dict[str, Recipe]:
    def transfers(d: Draw) -> Any:
        x = d.tensor(*d.rows())
        return [x.to(source).to(target) for source, target in permutations(devices, 2)]

    def split_product(d: Draw) -> Any:
        terms = d.length(8192)
        a, b = d.tensor(64, terms), d.tensor(terms, 16 * len(devices))
        parts = [a.to(each) @ part.to(each) for each, part in zip(devices, b.chunk(len(devices), 1), strict=True)]
        return torch.cat([each.to(d.device) for each in parts], 1)

    return {each.__name__: Recipe(each.__name__, each, ALL_FLOATS) for each in (transfers, split_product)}


def collectives(device: torch.device, seed: int) -> Iterator[tuple[str, Callable[[], Judgement]]]:
    """Every rank can compute what all have sent. The values are ±1 and 0, so sums are exact in any order."""
    timeout = datetime.timedelta(seconds=COLLECTIVE_SECONDS)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = distributed.Backend.default_device_backend_map.get(device.type, "gloo")
    place = device if device.type in distributed.Backend.default_device_backend_map else torch.device("cpu")
    distributed.init_process_group(backend, timeout=timeout)
    size = distributed.get_world_size()
    for dtype in (torch.float32, torch.bfloat16, torch.int32):
        for length in (each for each in COLLECTIVE_LENGTHS if each * size <= MOST_GATHERED):
            sent = np.random.default_rng([seed, length]).integers(-1, 2, (size, length), np.int8)
            sent[256:] *= dtype is not torch.bfloat16  # whose integers end there
            for name in Collective:
                yield f"c10d.{name}", partial(_collective, name, sent.astype(numpy_dtype(dtype)), place)
    distributed.destroy_process_group()


def _collective(name: Collective, sent: Array, device: torch.device) -> Judgement:
    own = to_tensor(sent[distributed.get_rank()]).to(device)
    is_sent = torch.tensor([int(np.array_equal(read(own), sent[distributed.get_rank()]))]).to(device)
    if name is Collective.ALL_GATHER:
        parts = [torch.zeros_like(own) for _ in sent]
        distributed.all_gather(parts, own)
        got, expected = np.stack([read(each) for each in parts]), sent
    elif name is Collective.BROADCAST:
        distributed.broadcast(own, len(sent) - 1)
        got, expected = read(own), sent[-1]
    else:
        distributed.all_reduce(own)
        got, expected = read(own), sent.astype(np.int32).sum(0).astype(sent.dtype)
    distributed.all_reduce(is_sent, distributed.ReduceOp.MIN)
    if not read(is_sent).all():
        return Judgement.unchecked(Kind.INCONCLUSIVE, "a rank's input was already wrong after its upload")
    return without_rounding(exactly(got, expected), "its inputs are small integers, where no rounding occurs")
