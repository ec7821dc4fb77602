"""A stored shadow as a recording. Nothing in it is run but ops that have a rule."""

from __future__ import annotations

import importlib.util
import json
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.installed import FRAMEWORKS, part_of
from ulprit.frontends.stored.encoding import Decoder
from ulprit.frontends.stored.log import FORMAT
from ulprit.judging.graph import Graph, Node, Op, Value
from ulprit.judging.shadow.recording import Place, Recording
from ulprit.numerics.formats import Array
from ulprit.report.storage import SHADOW_FILES


def load(folder: Path) -> Recording:
    path = folder / SHADOW_FILES[1]
    try:
        first, *lines = path.read_text(encoding="utf-8-sig").splitlines()
        header = json.loads(first)
        if header["shadow"] > FORMAT:
            raise UsageError(f"{path} has format {header['shadow']}, which needs a newer ulprit.")
        name = FRAMEWORKS[framework := header["framework"]]
        if importlib.util.find_spec(framework) is None:
            raise UsageError(f"the shadow in {folder} is of {name}, so the diff needs that too. A CPU's build will do.")
        if xxhash.xxh3_64_hexdigest("".join(lines).encode()) != header["checksums"][1]:
            raise ValueError("it has been changed or cut short")
        decoder = Decoder(folder / SHADOW_FILES[0], header["checksums"][0])
        decoder.places = [Place(*each) for each in json.loads(lines[0], object_hook=decoder)]
        return _recording(json.loads(lines[1], object_hook=decoder), part_of(framework, "shadowed"))
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from None
    except NoJudgement as error:
        raise UsageError(f"the shadow in {folder} cannot be lifted here: {error}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise UsageError(f"the shadow in {folder} is damaged: {error}.") from None


def _recording(data: dict[str, Any], frontend: Any) -> Recording:
    made = list(map(frontend.nodes_of_a_call, data["calls"]))
    notes = {
        Node(Op.named(how[0]), *how[1:]) if isinstance(how[0], str) else made[how[0]][how[1]]: note
        for how, note in data["nodes"]
    }
    return Recording(
        Graph(nodes=list(notes), buffers=data["buffers"], around=frontend.around_its_kernels),
        partial(_given, {number: array for number, (_, array) in data["given"].items()}),
        {number: name for number, (name, _) in data["given"].items()},
        notes,
        data["results"],
        data["device"],
        data["views"],
        data["weights"],
        data["imported"],
        left_out=[f"work in {FRAMEWORKS[each]}" for each in data["beside"]],
        rounds_literals=frontend.ROUNDS_LITERALS,
        arguments=data["arguments"],
        ends=data["ends"],
        is_cut_short=data["is_cut_short"],
    )


def _given(arrays: dict[int, Array], value: Value) -> Array:
    array = arrays[value.buffer]
    return array if value.view is None else value.signed(value.within(array.view(value.dtype)))
