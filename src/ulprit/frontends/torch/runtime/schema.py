"""What an op reads and writes, and which rule judges it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.rules import RULES
from ulprit.rules.rule import Rule

_RUNNING_STATISTICS = ("running_mean", "running_var")

# Arguments that PyTorch's own ops write although their schemas do not say so.
# Rules mark scratch outputs themselves.
UNDECLARED_WRITES = {
    "native_batch_norm": _RUNNING_STATISTICS,
    "cudnn_batch_norm": _RUNNING_STATISTICS,
    "miopen_batch_norm": _RUNNING_STATISTICS,
    "batch_norm_update_stats": _RUNNING_STATISTICS,
    "batch_norm_gather_stats": _RUNNING_STATISTICS,
    "batch_norm_gather_stats_with_counts": _RUNNING_STATISTICS,
    "batch_norm": _RUNNING_STATISTICS,
    "instance_norm": _RUNNING_STATISTICS,
    "_batch_norm_impl_index": _RUNNING_STATISTICS,
    "rrelu_with_noise": ("noise",),
    "mkldnn_rnn_layer_backward": ("workspace",),
    "_cudnn_rnn": ("dropout_state",),
    "_cudnn_rnn_backward": ("dropout_state", "reserve"),
    "miopen_rnn": ("dropout_state",),
    "miopen_rnn_backward": ("dropout_state", "reserve"),
    "cudnn_batch_norm_backward": ("reserveSpace",),
    "batch_norm_backward": ("reserve",),
    "fsdp::all_gather_copy_in": ("all_gather_output",),
}

# Raw bytes that a forward kernel has laid out for its own dtype. A kernel of a wider one would run over their end.
OPAQUE_BUFFERS = ("workspace", "reserve", "reserveSpace")

# Results that fused attention leaves unwritten unless it draws or is being debugged.
UNSPECIFIED_RESULTS = frozenset({"philox_seed", "philox_offset", "rng_state", "unused", "debug_attn_mask"})
# Others, by op and position, that only some of its paths or devices write.
SELDOM_WRITTEN = {
    "_scaled_dot_product_attention_math_for_mps": 1,
    "_scaled_dot_product_fused_attention_overrideable": 1,
    "_scaled_dot_product_fused_attention_overrideable_backward": 3,
}
# These pad their log-sum-exps. The number is the axis of the queries in their first result.
PADDED_LEVELS = {"_scaled_dot_product_efficient_attention": 2, "_efficient_attention_forward": 1}

# These take positions in their input's storage, so their rules are told where the input lies in it.
ADDRESSES_STORAGE = frozenset({"as_strided_copy", "as_strided_scatter"})

COLLECTIVES = frozenset({"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "symm_mem"})
OVERWRITES = frozenset({"copy", "fill", "zero"})
ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
# Besides declared views, these only allocate or change metadata.
COMPUTE_NOTHING = ALLOCATIONS | {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "_efficientzerotensor"),
    *("set", "resize", "resize_as", "_resize_output", "record_stream", "_empty_affine_quantized"),
}


@dataclass(frozen=True)
class Schema:
    name: str  # "aten.add_.Tensor"
    base: str  # "add"
    namespace: str
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    optional: frozenset[str]  # those with a default, and tensors that may be None
    written: tuple[str, ...]
    buffers: frozenset[str]  # the out= arguments
    returns: tuple[tuple[str, str | None], ...]  # each result's name, and the argument that it is
    rule: Rule | None
    each_tensor: bool
    returns_tensors: bool
    computes: bool
    is_random: bool
    is_collective: bool
    unread: frozenset[str]  # arguments that are overwritten whatever they hold

    def draws(self, arguments: dict[str, Any]) -> bool:
        """PyTorch counts attention and RNNs as random even without dropout."""
        return self.is_random and bool(arguments.get("dropout_p", arguments.get("dropout")) != 0)

    def has_no_effects(self, arguments: dict[str, Any]) -> bool:
        """An `out=` buffer is only written anew."""
        draws = self.draws(arguments)
        reads = [each for name, each in arguments.items() if name not in self.buffers]
        is_apart = not any(arguments[name] is each for name in self.buffers for each in reads)
        return self.namespace == "aten" and not draws and self.buffers.issuperset(self.written) and is_apart

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name, in the schema's order."""
        return {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}

    def outputs(self, arguments: dict[str, Any], result: Any) -> list[tuple[str, Any]]:
        """By name: what the op returned, and then the other arguments that it may write."""
        results = [result] if len(self.returns) == 1 else list(result or ())
        outputs = [(argument or name, value) for (name, argument), value in zip(self.returns, results, strict=True)]
        returned = {argument for _, argument in self.returns}
        return outputs + [(name, arguments[name]) for name in self.written if name not in returned]

    def new_results(self, result: Any) -> list[Any]:
        """Those that are no argument, and that a second run has to give again. Further raw bytes are workspaces."""
        found: list[Any] = []
        results = [result] if len(self.returns) == 1 else list(result or ())
        if self.base in SELDOM_WRITTEN:
            results[SELDOM_WRITTEN[self.base]] = None
        if self.base in PADDED_LEVELS and isinstance(levels := results[1], torch.Tensor):
            # Of packed sequences, the results do not tell where the padding begins.
            is_dense = levels.ndim == 3 and len(levels) == len(results[0])
            results[1] = levels[..., : results[0].shape[PADDED_LEVELS[self.base]]] if is_dense else None
        for (name, argument), each in zip(self.returns, results, strict=True):
            is_workspace = bool(found) and getattr(each, "dtype", None) is torch.uint8
            if argument is None and name not in UNSPECIFIED_RESULTS and not is_workspace:
                found += each if isinstance(each, list | tuple) else [each]
        return found

    def output_tensors(self, arguments: dict[str, Any], result: Any) -> dict[str, torch.Tensor]:
        named = {}
        for name, value in self.outputs(arguments, result):
            is_list = isinstance(value, list | tuple)
            named.update({f"{name}[{at}]": item for at, item in enumerate(value)} if is_list else {name: value})
        return {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}


@cache
def describe_op(op: Op) -> Schema:
    raw = hooks.schema_of(op)
    namespace, _, own_name = raw.name.partition("::")
    is_aten = namespace == "aten"
    base = _functional_name(own_name)
    declared = {
        each.name: each.alias_info.before_set for each in raw.arguments if each.alias_info and each.alias_info.is_write
    }
    undeclared = UNDECLARED_WRITES.get(base if is_aten else raw.name, ())
    returns = tuple(
        (
            each.name or ("the result" if len(raw.returns) == 1 else f"result {number}"),
            next(
                (name for name, alias in declared.items() if each.alias_info and alias & each.alias_info.before_set),
                None,
            ),
        )
        for number, each in enumerate(raw.returns)
    )
    rule = _find_rule(base, raw) if is_aten else None
    gives_tensors = bool(declared) or any("Tensor" in str(each.type) for each in raw.returns)
    changes_only_metadata = op.is_view or torch.Tag.inplace_view in op.tags or (is_aten and base in COMPUTE_NOTHING)
    buffers = frozenset(each.name for each in raw.arguments if each.is_out)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return Schema(
        name=str(op),
        base=base,
        namespace=namespace,
        positional=tuple(each.name for each in raw.arguments if not each.kwarg_only),
        defaults={each.name: each.default_value if each.has_default_value() else None for each in raw.arguments},
        optional=frozenset(
            each.name for each in raw.arguments if each.has_default_value() or str(each.type) == "Optional[Tensor]"
        ),
        written=tuple(each.name for each in raw.arguments if each.name in declared or each.name in undeclared),
        buffers=buffers,
        returns=returns,
        rule=rule,
        each_tensor=rule is not None and (rule.each_tensor or base.startswith("_foreach_")),
        returns_tensors=gives_tensors,
        computes=(gives_tensors or rule is not None) and not changes_only_metadata,
        is_random=is_random,
        is_collective=namespace in COLLECTIVES,
        unread=buffers | ({"self"} if base in OVERWRITES or (is_random and "self" in declared) else set()),
    )


def _functional_name(name: str) -> str:
    if name.startswith("__i") and name.endswith("__"):
        return "__" + name[3:]
    return name if name.endswith("__") else name.removesuffix("_")


def _find_rule(base: str, raw: Any) -> Rule | None:
    if raw.overload_name == "vec" or any(each.name == "unbiased" for each in raw.arguments):
        return None  # other arguments than the rule of that name takes; only a vendor's own kernel gets them whole
    names = [f"{base}.{_functional_overload(base, raw)}", base]
    if base.startswith("_foreach_"):
        names.append(base.removeprefix("_foreach_"))
    return next((RULES[name] for name in names if name in RULES), None)


def _functional_overload(base: str, raw: Any) -> str:
    """The plain overload that takes the same inputs as this in-place or out= one: "dim" for max.dim_max."""

    def inputs(schema: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema.arguments if not each.is_out and not each.kwarg_only]

    packet = getattr(torch.ops.aten, base, None)
    if raw.is_mutable and packet is not None:
        for overload in packet.overloads():
            candidate = hooks.schema_of(getattr(packet, overload))
            if not any(each.is_out for each in candidate.arguments) and inputs(candidate) == inputs(raw):
                return str(overload)
    return str(raw.overload_name or "default")
