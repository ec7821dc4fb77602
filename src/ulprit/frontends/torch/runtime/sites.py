"""Where in the user's program an op comes from."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from dataclasses import dataclass, replace
from types import FrameType
from typing import NamedTuple

import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.report.source_lines import Owner, owner_of
from ulprit.session.event import Site

REMEMBERED_NODES = 200_000  # chosen: more than one training step records


@dataclass(frozen=True)
class OpSite(Site):
    """Cheap to make for every op. It holds no frame and keeps no module alive."""

    modules: tuple[weakref.ref[torch.nn.Module], ...] = ()  # the innermost first
    in_gradient_transform: bool = False

    def module_path(self) -> str | None:
        """Like "GPT2Model.h.3.attn (GPT2Attention)", from the outermost running module that contains it."""
        running = [module for reference in self.modules if (module := reference()) is not None]
        while len(running) > 1 and _is_a_stray_function(running[0], running[1:]):
            del running[0]
        for root in reversed(running):
            if (name := _path(running[0], root)) is not None:
                return f"{type(root).__name__}.{name} ({type(running[0]).__name__})" if name else type(root).__name__
        return None


_PATHS: weakref.WeakKeyDictionary[torch.nn.Module, weakref.WeakKeyDictionary[torch.nn.Module, str | None]] = (
    weakref.WeakKeyDictionary()
)


def _path(module: torch.nn.Module, root: torch.nn.Module) -> str | None:
    if module not in _PATHS.get(root, ()):
        _PATHS.setdefault(root, weakref.WeakKeyDictionary()).update({each: name for name, each in root.named_modules()})
    return _PATHS[root].setdefault(module, None)


def _is_a_stray_function(module: torch.nn.Module, callers: list[torch.nn.Module]) -> bool:
    """Like `nn.Softmax()(x)`. Its caller's path says more."""
    return (
        _path(module, callers[0]) is None
        and next(module.parameters(), None) is None
        and _path(module, callers[-1]) is None
    )


def calling_site() -> OpSite:
    """As `Site.here`, with the modules and transforms that are running."""
    user, library, modules, transformed = None, None, [], False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == hooks.MODULE_CALL and isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            modules.append(weakref.ref(module))
        elif code.co_name in hooks.GRADIENT_TRANSFORMS:
            transformed = True
        elif user is None:
            owner = owner_of(code.co_filename)
            if owner is Owner.USER:
                user = code.co_filename, frame.f_lineno or 0
            elif owner is Owner.LIBRARY and library is None:
                library = code.co_filename, frame.f_lineno or 0
        frame = frame.f_back
    return OpSite(user or library or OpSite.line, library if user else None, None, tuple(modules), transformed)


def forward_line() -> tuple[str, int] | None:
    """In a model that is all PyTorch's own: that of the innermost `forward`."""
    frames = (pair for pair in traceback.walk_stack(None) if pair[0].f_code.co_name == "forward")
    return next(((frame.f_code.co_filename, line or 0) for frame, line in frames), None)


def is_building_a_module() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), torch.nn.Module) for frame in frames)


class _Maker(NamedTuple):
    """Of an autograd node. One that a backward pass makes, as a checkpoint does, can only run in a later pass."""

    site: OpSite
    op: hooks.Op
    backward_pass: int  # -1 outside of any

    def may_have_made(self, node: str) -> bool:
        return node.lower().startswith(self.op.__name__.partition(".")[0].replace("_", "") + "backward")


class Sites:
    """Locates ops, and gives a backward op the line of its forward op."""

    def __init__(self) -> None:
        # Each thread numbers its autograd nodes from zero, and a device's backward pass has a thread of its own.
        self._makers: dict[int, dict[int, _Maker]] = {}

    def locate(self, op: hooks.Op, builds_graph: bool) -> OpSite:
        site, node = calling_site(), hooks.running_node()
        # A module that runs during backward is a checkpoint being recomputed, and has a line of its own.
        if node is not None and not (site.modules and torch.is_grad_enabled()):
            name = node[0].rpartition("::")[2]
            site = replace(self._forward_site(name, node[1]) or site, backward_of=name)
        if builds_graph:
            threads = self._makers.setdefault(hooks.latest_node_number(), {})
            threads.setdefault(threading.get_ident(), _Maker(site, op, hooks.backward_pass_number()))
            if len(self._makers) > REMEMBERED_NODES:
                self._makers = dict(list(self._makers.items())[REMEMBERED_NODES // 2 :])
        return site

    def _forward_site(self, node: str, number: int) -> OpSite | None:
        """Of several with that number, one whose op fits the node, then this thread's own, and then the latest.

        The inputs' nodes would tell more, but asking for a view's inside the dispatcher can lose its gradient.
        """
        running, threads = hooks.backward_pass_number(), list(self._makers.get(number, {}).items())
        ranked = [
            (each.may_have_made(node), thread == threading.get_ident() and each.backward_pass < 0, at, each.site)
            for at, (thread, each) in enumerate(threads)
            if each.backward_pass < running
        ]
        return max(ranked)[-1] if ranked else None
