"""The private PyTorch interfaces that the checker relies on. Back ends' own are in `backends.py` and `xla.py`."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from ulprit.containment import signals
from ulprit.containment.stack import Headroom
from ulprit.containment.threads import in_new_thread
from ulprit.frontends.torch.runtime.transparency import calls, constructors, keys, paths
from ulprit.session.blind_spots import once_imported

Op: TypeAlias = "OpOverload[..., Any]"
Handler: TypeAlias = Callable[[Any, Sequence[type], tuple[Any, ...], dict[str, Any]], Any]
Result = TypeVar("Result")

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
# FSDP2's copies, whose kernels only call ordinary ops.
_WRAPPERS = {f"fsdp::{each}" for each in ("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat", "copy_")}
_VIEW_TRACKING = _C.DispatchKey.ADInplaceOrView
_GAUDI = "habana_frameworks.torch.utils.internal"
_TRACERS = (
    _C._TorchDispatchModeKey.FAKE,
    _C._TorchDispatchModeKey.PROXY,
    _C._TorchDispatchModeKey.FUNCTIONAL,
)


class Mode(TorchDispatchMode):
    """Hands every op that this thread dispatches to a function."""

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler, self._signals = handler, signals.Held(self._as_in_the_program)
        _prepare_pytorch()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function would silently run eager."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """`_keep_dynamo_out` does that later, without importing Dynamo into programs that have no use for it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return self.handler(func, types, args, kwargs)
        if types and handles_dispatch(types):  # autograd's `detach` names the plain class
            keys.expect_other_handlers()
        with self._signals, Headroom():
            if forward_ad._current_level >= 0:
                paths.prepare_for_forward_mode(Mode)
            excluded = keys.excluded_without_a_mode(func, args, kwargs)
            try:
                with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
                    return self.handler(func, types, calls.with_tensors_for_numbers(func, args), kwargs)
            except Exception as error:
                if not calls.Failure.is_needed(func, args):
                    raise
                return calls.Failure(error)

    def is_active(self) -> bool:
        return any(_C._get_dispatch_stack_at(level) is self for level in range(_C._len_torch_dispatch_stack()))

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Like `with mode`, but for this thread alone: that also sets flags that all threads share."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            stack = list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))
            if self in stack:  # the program may have left a mode of its own on top
                above = stack[::-1][: stack[::-1].index(self)]
                for each in [*above, self]:
                    _C._pop_torch_dispatch_stack(getattr(each, "_mode_key", None))
                for each in reversed(above):
                    _C._push_on_torch_dispatch_stack(each)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside `pushed`. Under a mode of the program's, it stays."""
        depth = _C._len_torch_dispatch_stack()
        if is_on_top := bool(depth) and _C._get_dispatch_stack_at(depth - 1) is self:
            _C._pop_torch_dispatch_stack(None)
        try:
            yield
        finally:
            if is_on_top:
                _C._push_on_torch_dispatch_stack(self)

    @contextmanager
    def beneath_the_others(self) -> Iterator[None]:
        """In the handler. An op that is called in here goes through the program's modes first, and then this one."""
        others = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        for each in (self, *reversed(others)):
            _C._push_on_torch_dispatch_stack(each)
        try:
            yield
        finally:
            for _ in (self, *others):
                _C._pop_torch_dispatch_stack(None)
            for each in reversed(others):
                _C._push_on_torch_dispatch_stack(each)

    @contextmanager
    def _as_in_the_program(self) -> Iterator[None]:
        """Inside the handler: autograd, autocast and this mode as the program's call had them."""
        with _C._RestorePythonTLSSnapshot(), keys.with_autograd(), self.pushed():
            yield


@cache
def _prepare_pytorch() -> None:
    _admit_higher_order_operators()
    keys.mark_autocast_composites()
    constructors.keep_working_under(Mode)
    paths.keep_the_plain_ones(Mode)
    once_imported("torch._dynamo", _keep_dynamo_out)
    once_imported(_GAUDI, _note_gaudis_mode)


def _note_gaudis_mode() -> None:
    if sys.modules[_GAUDI].is_lazy():
        keys.LAZY_DEVICES.add("hpu")


def _admit_higher_order_operators() -> None:
    """Older releases raise an error for a mode that the operator has not heard of."""
    if hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        return
    operators: Any = HigherOrderOperator
    dispatch = operators.dispatch

    def admitting(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        op.python_key_table.setdefault(
            Mode, lambda mode, *args, **kwargs: mode.__torch_dispatch__(op, [], args, kwargs)
        )
        return dispatch(op, *args, **kwargs)

    operators.dispatch = admitting


def watch_new_threads(mode: Mode, is_wanted: Callable[[], bool]) -> weakref.WeakSet[threading.Thread]:
    """Modes are per thread, and a new thread starts with none. Returns the growing set of those that got one."""
    watched: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
    thread_class: Any = threading.Thread
    bootstrap = thread_class._bootstrap_inner

    def bootstrap_under_mode(thread: threading.Thread) -> None:
        if is_wanted():
            watched.add(thread)
        with mode.pushed() if thread in watched else nullcontext():
            bootstrap(thread)

    thread_class._bootstrap_inner = bootstrap_under_mode
    return watched


def _keep_dynamo_out() -> None:
    """Or it would compile the checker."""
    disable = sys.modules["torch._dynamo"].disable
    Mode.__torch_dispatch__ = disable(Mode.__torch_dispatch__)  # type: ignore[method-assign]
    keys.keep_dynamo_out()
    constructors.keep_dynamo_out()
    paths.keep_dynamo_out()


def without_modes() -> Any:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def without_autocast() -> Any:
    return _C._DisableAutocast()


@contextmanager
def unobserved() -> Iterator[None]:
    """For the checker's own tensor work, which no mode, subclass, autograd graph, tracer or autocast may see."""
    had_grad, trace = _C.is_grad_enabled(), _C._get_tracing_state()  # `no_grad` takes longer than a small op
    layers = _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), keys.excluded_for_the_checker())
    with layers, _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        _C._set_grad_enabled(False)
        if trace is not None:
            _C._set_tracing_state(None)
        try:
            yield
        finally:
            _C._set_grad_enabled(had_grad)
            if trace is not None:
                _C._set_tracing_state(trace)


def observed_only_by(mode: Mode) -> AbstractContextManager[None]:
    """Inside `unobserved`: let one mode of ours see ops again."""
    return _only_under(mode.pushed())


@contextmanager
def _only_under(modes: AbstractContextManager[Any]) -> Iterator[None]:
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Python, False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.PythonTLSSnapshot, False),  # 2.6 asserts that this has run
        without_modes(),
        modes,
    ):
        yield


@contextmanager
def with_only(modes: AbstractContextManager[Any]) -> Iterator[None]:
    """Inside `unobserved`: for a back end that consists of modes."""
    with _C._EnableTorchFunction(), _only_under(modes):
        yield


def in_clean_thread(work: Callable[[], Result]) -> Result:
    """Run with autograd as it is by default: inside a mode it is off, and the program's hooks would apply."""
    result: Result = in_new_thread(lambda: calls.call_with_own_warnings(work, (), {}))
    return result


def is_autocasting() -> bool:
    """In a handler: whether autocast will act on the ops inside this one's kernel."""
    return bool(_C._is_any_autocast_enabled())


def autocasting_as_at_entry() -> Any:
    """Inside `unobserved`, in a handler."""
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), keys.excluded_with_autocast())


def is_called_by_name() -> bool:
    """Whether the program has called an entry of `torch.ops`, as an experiment outside of any handler has."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    is_handled = any(each.f_code.co_name == "__torch_dispatch__" for each in frames)
    return not is_handled or any(each.f_globals.get("__name__") == "torch._ops" for each in frames)


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


# torch.func unwraps tensors before a mode sees them, so only its frames tell that a gradient is being taken.
GRADIENT_TRANSFORMS = frozenset({"_vjp_with_argnums", "grad_and_value_impl"})
MODULE_CALL = "_call_impl"


def has_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def is_tracing() -> bool:
    """Whether ops are being recorded into a graph, where nothing is computed yet."""
    return bool(_C._len_torch_dispatch_stack()) and any(_C._get_dispatch_mode(key) is not None for key in _TRACERS)


def handles_dispatch(types: Sequence[type]) -> bool:
    """Whether one of the tensors is of a subclass that turns the op into other ops."""
    return any(getattr(each, "__torch_dispatch__", None) is not _C._disabled_torch_dispatch_impl for each in types)


def only_wraps(tensor: torch.Tensor) -> bool:
    """As under `vmap`. It shows a device, whose own functions would crash on it."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor)) or handles_dispatch([type(tensor)])


def is_operator(op: object) -> bool:
    """False for higher-order operators like torch.cond, which take functions."""
    return isinstance(op, OpOverload)


def schema_of(op: Op) -> Any:
    return op._schema


def is_composite(op: Op, device_type: str) -> bool:
    """Whether, on this kind of device, the op is nothing but calls of other ops."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    if not (_C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), _COMPOSITE)):
        return False
    return not has_kernel(op.name(), _C._dispatch_key_for_device(device_type))


def call_composite(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the C++ composition that the dispatcher would have run, where `op.decompose` prefers a Python one.

    Its views have to be tracked as they are without a mode: matmul picks its kernel by their `requires_grad`.
    """
    with _C._RestorePythonTLSSnapshot():
        untracked = _C._dispatch_tls_is_dispatch_key_excluded(_VIEW_TRACKING)
    tracks_itself = _C._dispatch_has_kernel_for_dispatch_key(op.name(), _VIEW_TRACKING)
    with _C._SetExcludeDispatchKeyGuard(_VIEW_TRACKING, untracked or tracks_itself):
        return paths.chosen(op.name(), Mode, partial(op._op_dk, _COMPOSITE, *args, **kwargs), args, kwargs)


def lacks_a_derivative(op: Op, device_type: str) -> bool:
    """Whether a device's own kernel has replaced the composition from which autograd would have taken one."""
    has_kernel, own = _C._dispatch_has_kernel_for_dispatch_key, _C._dispatch_key_for_device(device_type)
    if not (_C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), _COMPOSITE) and has_kernel(op.name(), own)):
        return False
    keys = (each for each in ("Autograd", f"Autograd{own}") if _C._parse_dispatch_key(each) is not None)
    return not any(has_kernel(op.name(), each) for each in keys)


def is_wrapper(op: Op, device_type: str) -> bool:
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return bool(op.name() in _WRAPPERS and has_kernel(op.name(), _C._dispatch_key_for_device(device_type)))


def call_kernel(op: Op, device_type: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(getattr(_C.DispatchKey, _C._dispatch_key_for_device(device_type)), *args, **kwargs)


def decomposition_of(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def has_no_memory(tensor: torch.Tensor) -> bool:
    """Forward-mode autograd makes zero tensors without storage."""
    return bool(tensor._is_zerotensor())


# Its `raw_repr()` is equal for tensors of one layout and kind of device, with the same lazy flags.
keys_of = _C._dispatch_keys


def is_parameter(tensor: torch.Tensor) -> bool:
    """Or a view of one, like the transposed weight that `linear` multiplies by."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one storage."""
    key: int = tensor.untyped_storage()._cdata
    return key


def is_held_natively(tensor: torch.Tensor) -> bool:
    """By anything but its Python object."""
    return bool(_C.TensorBase._use_count(tensor) > 1)


def is_in_backward() -> bool:
    return _C._current_autograd_node() is not None


def operand_precisions() -> Hashable:
    """Every product asks, so it goes past the properties of `torch.backends`."""
    if (read := getattr(_C, "_get_fp32_precision_getter", None)) is None:  # before PyTorch 2.9
        return torch.get_float32_matmul_precision(), _C._get_cudnn_allow_tf32()
    return read("cuda", "matmul"), read("cuda", "conv"), read("mkldnn", "matmul"), read("mkldnn", "conv")


def without_versions() -> Any:
    """As inside a handler, where an inference tensor may be written at any time."""
    return _C._AutoDispatchBelowADInplaceOrView()


# Not None under torch.jit.trace, which records even a look at a tensor's sizes.
jit_trace = _C._get_tracing_state


def running_node() -> tuple[str, int] | None:
    """The name and sequence number of the autograd node that is running backward in this thread."""
    node = _C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


# It grows with each pass, nested ones too, and is -1 outside of any.
backward_pass_number: Callable[[], int] = _C._current_graph_task_id


def latest_node_number() -> int:
    """Autograd makes an op's node before the op runs, so inside the op this is its own node's number."""
    return int(_C._autograd._get_sequence_nr()) - 1


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with the lazy negation flag toggled."""
    return tensor._neg_view()


def qualified_name(op: object) -> str | None:
    """Like "mylib::my_op", for what `custom_op` returns and for entries of `torch.ops`."""
    if isinstance(op, OpOverload):
        return str(op._schema.name)
    return getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)


def is_in_shared_memory(storage: torch.UntypedStorage) -> bool:
    """`is_shared` alone is true for every CUDA storage."""
    return storage.device.type == "cpu" and bool(storage.is_shared())


def replaces_kernel(module: object, op: str) -> bool:
    """Whether one of this module's globals is a `Library` with a kernel for an op like "aten.mm.default"."""
    key = op.removesuffix(".default").replace(".", "/", 1) + "/"
    values = list(vars(module).values()) if type(module) is type(sys) else []
    libraries: list[Any] = [value for value in values if type(value) is torch.library.Library]
    return any(name.startswith(key) for library in libraries for name in library._op_impls)


DEVICE_PLUGINS: dict[str, str] = {}  # by device type, the module whose import registered it


def watch_device_plugins() -> None:
    register: Any = torch._register_device_module

    def noting(device_type: str, module: object) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
        DEVICE_PLUGINS[device_type] = next((frame.f_globals.get("__name__", "") for frame in frames), "")
        return register(device_type, module)

    torch._register_device_module = noting
