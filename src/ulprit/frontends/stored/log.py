"""What a frontend notes while a program runs. Given arrays go to the disk at once, and all else at the end."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from ulprit.errors import NoJudgement
from ulprit.frontends.stored.encoding import Encoder, Written
from ulprit.judging.graph import Graph, Node, Op, Value, values_in
from ulprit.judging.shadow.recording import Note, Place, Result
from ulprit.numerics.formats import Array, DType
from ulprit.report.folder import is_foreign
from ulprit.report.source_lines import where
from ulprit.report.storage import SHADOW_FILES
from ulprit.session import blind_spots
from ulprit.verdicts import Judgement, Kind

FORMAT = 1  # of a shadow
MOST_OPS, MOST_READ = 100_000, 2**27  # chosen: ops, and elements of results, that a diff can hold in memory


class Shadow:
    """One for each process. Of a program that uses two frameworks, the one that has computed more is stored."""

    def __init__(self, folder: Path, root: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if foreign := [name for name in SHADOW_FILES if is_foreign(folder / name)]:
            raise FileExistsError(f"{folder / foreign[0]} is not from ulprit, and would be replaced")
        for name in SHADOW_FILES:
            (folder / name).unlink(missing_ok=True)
        self._folder, self.root, self.logs = folder, root, list[Log]()
        self.encoder, self.is_open = Encoder(folder / SHADOW_FILES[0]), True
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_open", False))

    def keep(self, array: Array) -> Written:
        if array.nbytes > 2**20 and array.nbytes > shutil.disk_usage(self._folder).free / 2:
            raise NoJudgement(f"{self._folder} has too little room for the weights", Kind.TOO_LARGE)
        return self.encoder.written(array)

    def give_up(self, failure: Judgement) -> None:
        """A shadow with a hole would mislead."""
        if self.is_open:
            self.is_open = False
            problems = (replace(each, summary=f"no shadow is stored: {each.summary}") for each in failure.problems)
            blind_spots.note("--shadow", Judgement.of(*problems))
            with suppress(OSError):
                (self._folder / SHADOW_FILES[0]).unlink()

    def finish(self) -> None:
        if self.is_open:
            log, *others = sorted(self.logs, key=Log.elements, reverse=True)
            body = self.encoder(log.contents() | {"beside": [each.framework for each in others if each.notes]})
            lines = [json.dumps(each, separators=(",", ":")) for each in (self.encoder.of_places(), body)]
            checksums = [self.encoder.close(), xxhash.xxh3_64_hexdigest("".join(lines).encode())]
            header = json.dumps({"shadow": FORMAT, "framework": log.framework, "checksums": checksums})
            (self._folder / SHADOW_FILES[1]).write_text("\n".join([header, *lines, ""]), encoding="ascii")
            self.is_open = False


class Log:
    """One framework's part. A node's `call` is what its frontend makes it of again, with its place among those."""

    def __init__(self, shadow: Shadow, framework: str) -> None:
        self.shadow, self.framework, self.device = shadow, framework, "cpu"
        self.notes: dict[Node, Note] = {}
        self.calls: dict[Node, tuple[Any, int]] = {}
        self.given: dict[int, tuple[str, Written]] = {}
        self.buffers: dict[int, tuple[int, DType]] = {}
        self.views: dict[Value, Place] = {}
        self.weights, self.arguments, self.imported = set[int](), set[int](), set[int]()
        self.taken_over = set[int]()  # buffers whose contents have become given ones, so that they are no ends
        self.last: tuple[Value, Callable[[], Array], Place] | None = None  # that was computed
        self._results, self._names, self._read = list[Result](), Counter[str](), 0
        self._where = cache(lambda line: where(line, shadow.root))
        shadow.logs.append(self)

    @property
    def is_full(self) -> bool:
        return len(self.notes) >= MOST_OPS or self._read >= MOST_READ

    @property
    def is_open(self) -> bool:
        return self.shadow.is_open and not self.is_full

    @property
    def has_results(self) -> bool:
        return any(each.value.format for each in self._results)

    def at(self, place: Place) -> str:
        return str(self._where(place.line))

    def elements(self) -> int:
        return sum(each.size for node in self.notes for each in values_in(node.outputs))

    def note_result(self, value: Value, real: Array, place: Place) -> None:
        """The program has read it. It is copied, since its buffer may be written again."""
        self._names[name := self.at(place)] += 1
        copy = Value(-1 - len(self._results), value.shape, value.dtype)
        self.notes[Node(Op.named("clone"), [value], [copy])] = Note(place, rearranges=True)
        name = f"output at {name}" + f" (reading {self._names[name]})" * (self._names[name] > 1)
        self._results.append(Result(name, copy, self.shadow.keep(real)))  # type: ignore[arg-type]
        self._read += real.size

    def _readings(self) -> set[Node]:
        """The nodes that only move elements on their way to being read."""
        found, read, used = set[Node](), set[int](), set[int]()
        for node, note in reversed(self.notes.items()):
            buffers = {each.buffer for each in values_in(node.outputs)}
            is_only_read = all(each < 0 or each in read for each in buffers) and buffers.isdisjoint(used)
            moves = (note.rearranges or node.op.name == "copy") and not note.overwrites
            if is_only_read and moves and sum(each.size for each in values_in(node.outputs)) <= _first_size(node):
                found.add(node)
            (read if node in found else used).update(each.buffer for each in node.inputs)
        return found

    def _ends(self) -> list[Value]:
        """First results of which nothing is used. Reading a part of one is no use: the rest may be saved unseen."""
        unused, readings = dict[int, Node](), self._readings()
        for node in (each for each in self.notes if each not in readings):
            spent = {unused[each.buffer] for each in node.inputs if each.buffer in unused}
            for value in values_in([each.outputs for each in spent]):
                unused.pop(value.buffer, None)
            for value in values_in(node.outputs):
                unused.pop(value.buffer, None)
                unused[value.buffer] = node
        firsts = ((buffer, next(values_in(node.outputs))) for buffer, node in unused.items())
        return [each for buffer, each in firsts if each.buffer == buffer and buffer not in self.taken_over]

    def contents(self) -> dict[str, Any]:
        """Of a program that is cut short, the ends are arbitrary."""
        if not (self.has_results or self.is_full) and self.last is not None and self.last[0] in self._ends():
            self.note_result(self.last[0], self.last[1](), self.last[2])
        ends = [] if self.is_full else self._ends()
        decided = [node.outputs for node, note in self.notes.items() if note.turn is not None]
        nodes = Graph(nodes=list(self.notes), outputs=[ends, decided, [e.value for e in self._results]]).needed()
        calls = {id(self.calls[each][0]): self.calls[each][0] for each in nodes if each in self.calls}
        numbers = {key: at for at, key in enumerate(calls)}

        reads = (
            at for at, node in enumerate(self.notes) if any(e.buffer < 0 and e.format for e in values_in(node.outputs))
        )
        after_a_read = set(list(self.notes)[next(reads, len(self.notes)) :])

        def stored(node: Node) -> list[Any]:
            call, at = self.calls.get(node, (None, 0))
            how = (node.op.name, list(node.args), list(node.outputs)) if call is None else (numbers[id(call)], at)
            note = self.notes[node]
            follows = note.follows_an_export or node in after_a_read
            return [how, replace(note, place=self._written(note.place), follows_an_export=follows)]

        return {
            **{
                name: getattr(self, name) for name in ("device", "given", "buffers", "weights", "arguments", "imported")
            },
            "calls": list(calls.values()),
            "nodes": list(map(stored, nodes)),
            "views": {value: self._written(place) for value, place in self.views.items()},
            "results": self._results,
            "ends": ends,
            "is_cut_short": self.is_full,
        }

    def _written(self, place: Place) -> Place:
        shown = self._where(place.line)
        return replace(place, line=(shown.file, shown.line), written=shown)


def _first_size(node: Node) -> int:
    return next((each.size for each in node.inputs), 0)
