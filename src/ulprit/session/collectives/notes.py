"""What a rank tells the others about one call, before it and after it."""

from __future__ import annotations

import json
import platform
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulprit.judging.collectives.digests import Digest, Place
from ulprit.judging.collectives.verdict import Pieces
from ulprit.numerics.formats import Array, format_of


@dataclass(frozen=True)
class Note:
    kind: str  # of the call, in words that are the same on all ranks
    start: int | None  # as in a `Stretch`
    pieces: Pieces
    remark: str = ""  # for the evidence of a finding
    host: str = field(default_factory=platform.node)

    def encoded(self) -> bytes:
        pieces = [
            [place, each.size, each.fingerprint, str(each.dtype), *_texts(each)] for place, each in self.pieces.items()
        ]
        return json.dumps([self.kind, self.start, pieces, self.remark, self.host]).encode()

    @staticmethod
    def decoded(data: bytes) -> Note:
        kind, start, pieces, *words = json.loads(data)
        return Note(kind, start, {Place(*place): _digest(*rest) for place, *rest in pieces}, *words)


def _texts(digest: Digest) -> list[str | None]:
    return [None if each is None else b64encode(each.tobytes()).decode() for each in (digest.sample, digest.blocks)]


def _digest(size: int, fingerprint: int, name: str, sample: Any, blocks: Any) -> Digest:
    if sample is None:
        return Digest(size, fingerprint, np.dtype(name))
    is_float = format_of(np.dtype(name)) is not None

    def array(text: str) -> Array:
        return np.frombuffer(b64decode(text), np.float64 if is_float else np.int64)

    columns = None if blocks is None else array(blocks).reshape(3 if is_float else 1, -1)
    return Digest(size, fingerprint, np.dtype(name), array(sample), columns)
