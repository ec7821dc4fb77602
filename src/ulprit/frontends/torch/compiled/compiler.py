"""Every private interface of Dynamo and Inductor that the checker relies on."""

from __future__ import annotations

import copy
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node

from ulprit.containment.quiet import Silenced
from ulprit.report.source_lines import owner_of
from ulprit.session.blind_spots import once_imported

_torch: Any = torch
_own = threading.local()
_GRAPH_TREES = "torch._inductor.cudagraph_trees"


def wrap_graphs(wrap: Callable[[GraphModule | None, Callable[..., Any], Any], Callable[..., Any]]) -> None:
    """`wrap` gets each graph as Dynamo captured it, or None if that cannot be kept, its compiled form and the backend.

    No cache skips this place.
    """

    def install() -> None:
        output_graph = sys.modules["torch._dynamo.output_graph"].OutputGraph
        call_backend = output_graph.call_user_compiler

        def wrapping(output: Any, graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
            if output.export or getattr(_own, "is_compiling", False):
                return call_backend(output, graph, *args, **kwargs)
            captured = None
            with suppress(Exception):
                captured = copy_of(graph)  # backends rewrite it in place
                captured.meta["arguments"] = argument_names(graph)
            return wrap(captured, call_backend(output, graph, *args, **kwargs), output.compiler_fn)

        output_graph.call_user_compiler = wrapping
        _torch._dynamo.reset_code_caches()  # what was compiled earlier would run unseen

    once_imported("torch._dynamo", install)


def wrap_device_graphs(around: Callable[[], AbstractContextManager[Any]]) -> None:
    """Of `mode="reduce-overhead"`: each warm-up, capture and replay."""

    def install() -> None:
        manager = sys.modules[_GRAPH_TREES].CUDAGraphTreeManager
        run = manager.run

        def wrapping(*args: Any, **kwargs: Any) -> Any:
            with around():
                return run(*args, **kwargs)

        manager.run = wrapping

    once_imported(_GRAPH_TREES, install)


@contextmanager
def uncompiled() -> Iterator[list[object]]:
    """Compiled functions run as they are written. The list gets an item for each."""
    met: list[object] = []
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        yield met
        return

    from_stance = frames._callback_from_stance

    def noting(callback: object) -> object:
        met.extend([callback] * bool(callback))
        return from_stance(callback)

    with torch.compiler.set_stance("force_eager"), patch.object(frames, "_callback_from_stance", noting):
        yield met


def copy_of(graph: GraphModule) -> GraphModule:
    return GraphModule(graph, copy.deepcopy(graph.graph))


def argument_names(graph: GraphModule) -> list[str]:
    """As the program spells them: "x", or "self.linear.weight"."""
    names = []
    for node in graph.graph.find_nodes(op="placeholder"):
        spelled = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.name)
        names.append(_as_spelled(_called(spelled)))
    return names if len(set(names)) == len(names) else [f"{name} (argument {at})" for at, name in enumerate(names)]


def _called(name: Any) -> str:
    """It is a method in older releases."""
    return str(name() if callable(name) else name)


def line_of(node: Node) -> tuple[str, int] | None:
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return min(((file, int(at)) for file, at in reversed(lines)), key=lambda e: owner_of(e[0]).value, default=None)


def module_of(node: Node) -> str | None:
    for path, kind in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
        return f"{_as_spelled(path).removeprefix('self.')} ({getattr(kind, '__name__', kind)})"
    return None


def _as_spelled(source: str) -> str:
    spelled = re.sub(r"(\._modules|\._parameters|\._buffers|\b[LG])\['(\w+)'\]", r".\2", source)
    return spelled.replace("(.", "(").lstrip(".")


def backend_name(backend: Any) -> str:
    return str(getattr(backend, "_compiler_name", None) or getattr(backend, "__name__", "a custom backend"))


@contextmanager
def own_compilation(without_rewrites: bool = False, with_eager_draws: bool = False) -> Iterator[None]:
    """For compiling a graph once more, and for running that."""
    from torch._inductor.fx_passes import post_grad

    settings: dict[str, bool] = {"fallback_random": True} if with_eager_draws else {}
    with ExitStack() as stack, Silenced():
        if without_rewrites:
            settings |= dict.fromkeys(("pattern_matcher", "joint_graph_constant_folding", "fx_graph_cache"), False)
            stack.enter_context(_torch._functorch.config.patch(enable_autograd_cache=False))
            for name in ("reinplace_inplaceable_ops", "remove_noop_ops"):
                stack.enter_context(patch.object(post_grad, name, lambda *args: None))
        stack.enter_context(_torch._inductor.config.patch(settings))
        stack.enter_context(patch.object(_own, "is_compiling", True, create=True))
        yield


def aot_eager(graph: GraphModule, inputs: object) -> Callable[..., Any]:
    """Only that part of the backend of this name which replaces some ops by their decompositions as it traces."""
    from torch._dispatch.python import enable_python_dispatcher

    def forward(*args: Any) -> Any:
        with enable_python_dispatcher():
            return graph.forward(*args)

    return forward


def changed_settings() -> list[str]:
    """Lines of code that set what the program has set. Any with a path in it is left out."""
    lines = _torch._inductor.config.codegen_config().splitlines()
    return [
        line for line in lines if line.startswith("torch._inductor.config.") and "/" not in line and "<" not in line
    ]


def is_compiled_backward(node: Any) -> bool:
    return node is not None and node.name() == "CompiledFunctionBackward"


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def keeps_its_graph() -> bool:
    """Whether the running backward pass may be followed by another."""
    return bool(_torch._C._autograd._get_current_graph_task_keep_graph())


def is_under_a_transform() -> bool:
    return bool(_torch._C._are_functorch_transforms_active())
