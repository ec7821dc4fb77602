"""The simulated device: PyTorch's PrivateUse1 backend over host memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ulprit.simulator import backend

NAME = "sim"

# kernel(op, *args, **kwargs) works on CPU views of the device's memory, and `op` is the sound CPU kernel.
Kernel: TypeAlias = Callable[..., Any]

_C: Any = torch._C
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_replacements: dict[str, Kernel] = {}
_hardware: dict[str, Kernel] = {}


def plant(kernels: dict[str, Kernel]) -> None:
    """Plant faults or lawful variations, by op: "mm" for every overload, or "scatter.src" for one."""
    install()
    _replacements.update(kernels)
    for name in kernels:
        _run_whole(name.partition(".")[0])


@contextmanager
def replaced(kernels: dict[str, Kernel]) -> Iterator[None]:
    """Like `plant`, for the length of a block."""
    earlier = dict(_replacements)
    plant(kernels)
    try:
        yield
    finally:
        _replacements.clear()
        _replacements.update(earlier)


def build_on(kernels: dict[str, Kernel]) -> None:
    """Make these the device's sound kernels, in place of the CPU's: those that replacements get as their `op`."""
    install()
    _hardware.clear()
    _hardware.update(kernels)
    for name in kernels:
        _run_whole(name.partition(".")[0])


@dataclass
class Traffic:
    """What the host has asked of the device. A read makes the host wait for everything before it."""

    kernels: int = 0
    reads: int = 0
    bytes_read: int = 0

    def note(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sources = [each for each in tree_leaves(args[op == "copy_" :]) if _is_on_device(each)]
        target = args[0].device if op == "copy_" else kwargs.get("device")
        if sources and (op in ("_local_scalar_dense", "equal") or (target is not None and target.type == "cpu")):
            self.reads, self.bytes_read = self.reads + 1, self.bytes_read + sources[0].nbytes
        else:
            self.kernels += not op.startswith("empty")


_traffic: list[Traffic] = []


@contextmanager
def counted() -> Iterator[Traffic]:
    _traffic.append(traffic := Traffic())
    try:
        yield traffic
    finally:
        _traffic.pop()


class _Module:
    """What PyTorch expects to find as `torch.sim`."""

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def _is_in_bad_fork(self) -> bool:
        return False

    def manual_seed_all(self, seed: int) -> None:
        """It draws from the CPU's generator, which `torch.manual_seed` seeds itself."""

    def get_device_name(self, device: object = None) -> str:
        return "simulated accelerator"

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


@cache
def install() -> list[torch.library.Library]:
    """Register the device, once. PyTorch has room for one such backend in a process."""
    backend.register(NAME, _Module())
    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_run, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # Ops with a CPU kernel would otherwise go to generic kernels that allocate on the device.
    for name in _C._dispatch_get_all_op_names():
        has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, name)
        base, _, overload = name.removeprefix("aten::").partition(".")
        whole = base in ("convolution", "convolution_backward", "copy_", "_to_copy", "resize_as_")
        if name.startswith("aten::") and (has_kernel("CPU") or whole) and not has_kernel("CompositeImplicitAutograd"):
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            aten.impl(op, partial(_run, op), "PrivateUse1")
    aten.impl("_copy_from", lambda source, target, non_blocking=False: target.copy_(source), "PrivateUse1")
    _clone_storages_on_the_host()
    return [fallback, aten]  # the registrations last as long as these objects


@cache
def _run_whole(base: str) -> None:
    """Gives the device its own kernel for an op that PyTorch builds from others, or a replacement would never run."""
    packet = getattr(torch.ops.aten, base)
    for op in (getattr(packet, overload) for overload in packet.overloads()):
        has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
        if _C._dispatch_has_kernel(op.name()) and not any(
            map(has_kernel, ("PrivateUse1", "CompositeImplicitAutograd"))
        ):
            install()[1].impl(op, partial(_run, op), "PrivateUse1")


def _clone_storages_on_the_host() -> None:
    """The device has no allocator, which `deepcopy` would use."""
    clone: Any = torch.UntypedStorage.clone

    def clone_anywhere(storage: torch.UntypedStorage) -> Any:
        return _as_device(clone(storage.host)) if hasattr(storage, "host") else clone(storage)

    torch.UntypedStorage.clone = clone_anywhere  # type: ignore[method-assign, assignment]


def _as_device(host: torch.UntypedStorage) -> Any:
    storage = _C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host
    return storage


def _point(tensor: torch.Tensor, storage: Any, like: torch.Tensor) -> torch.Tensor:
    op = torch.ops.aten.set_.source_Storage_storage_offset
    op.redispatch(_CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    _C._set_conj(tensor, like.is_conj())
    _C._set_neg(tensor, like.is_neg())
    return tensor


def _is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _host_view(tensor: torch.Tensor) -> torch.Tensor:
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), storage, tensor)


@contextmanager
def _as_on_the_cpu() -> Iterator[None]:
    """Below autograd and modes, but with the lazy conjugates that a Python kernel is otherwise denied."""
    exclude = _C._SetExcludeDispatchKeyGuard
    with (
        _C._DisableTorchDispatch(),
        _C._AutoDispatchBelowADInplaceOrView(),
        exclude(_C.DispatchKey.Conjugate, False),
        exclude(_C.DispatchKey.Negative, False),
    ):
        yield


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    base = op._schema.name.removeprefix("aten::")
    if (op.is_view or base == "set_") and _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU"):
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
    with _as_on_the_cpu():
        if _traffic:
            _traffic[-1].note(base, args, kwargs)
        views = {id(each): (each, _host_view(each)) for each in tree_leaves((args, kwargs)) if _is_on_device(each)}

        def to_host(value: Any) -> Any:
            if isinstance(value, torch.device) and value.type == NAME:
                return torch.device("cpu")
            return views[id(value)][1] if _is_on_device(value) else value

        kernel, own = (each.get(f"{base}.{op._overloadname}") or each.get(base) for each in (_replacements, _hardware))
        sound = op if own is None else partial(own, op)
        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        host_args = _with_numbers_wrapped(op, host_args)
        result = kernel(sound, *host_args, **host_kwargs) if kernel else sound(*host_args, **host_kwargs)
        for tensor, view in views.values():
            _follow_resize(tensor, view)
        if kwargs.get("device") is not None and kwargs["device"].type == "cpu":
            return result
        originals = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        originals.update({id(view): tensor for tensor, view in views.values()})
        return tree_map(lambda each: originals[id(each)] if id(each) in originals else _to_device(each), result)


def _with_numbers_wrapped(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`x % 3` arrives as the overload for two tensors, which Python cannot call with a number."""
    tensor = next((each for each in args if isinstance(each, torch.Tensor)), None)
    if tensor is None or _C._should_allow_numbers_as_tensors(op._opname):
        return args
    return tuple(
        torch.scalar_tensor(each, dtype=_WIDEST[type(each)], device="cpu").to(torch.result_type(tensor, each))
        if type(each) in _WIDEST and str(slot.type) == "Tensor"
        else each
        for each, slot in zip(args, op._schema.arguments, strict=False)
    )


def _follow_resize(tensor: torch.Tensor, view: torch.Tensor) -> None:
    host, storage = view.untyped_storage(), tensor.untyped_storage()
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        _point(tensor, _as_device(host), view)
    elif (view.shape, view.stride()) != (tensor.shape, tensor.stride()):
        _point(tensor, storage, view)


def _to_device(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return _point(backend.empty_tensor(value.dtype), _as_device(value.untyped_storage()), value)
