"""The ops that have a dense CUDA, MPS or XPU kernel and none of their own for the CPU, and how ulprit judges each."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
import torchgen

from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.rules.products.quantised import OPAQUE

DECLARATIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
DEVICES = ("CUDA", "MPS", "XPU")
IN_PARTS, WHOLE, NO_RULE = "judged in parts", "judged whole", "no rule"

_REASONS = {
    "its sparse layout is the vendor's own": (
        "_cslt_compress _cslt_sparse_mm _to_sparse_semi_structured _sparse_semi_structured_tile "
        "_sparse_semi_structured_apply _sparse_semi_structured_apply_dense _sparse_semi_structured_linear "
        "_sparse_semi_structured_mm _sparse_semi_structured_addmm"
    ),
    "its weights are packed in an undocumented layout": " ".join(
        [*OPAQUE, "_convert_weight_to_int4pack", "_mixed_dtypes_linear"]
    ),
    "it only chooses a kernel": "_use_cudnn_ctc_loss _use_miopen_ctc_loss _cslt_sparse_mm_search",
    "its result is a library's private buffer": "_cudnn_rnn_flatten_weight _cudnn_init_dropout_state",
    "any key is as good as another": "_philox_key_split _philox_key_fold_in",
    "only `copy_` and fallbacks call it, and those are judged": "_copy_from _copy_from_and_resize",
    "it is a placeholder, for Python code to replace": "_triton_multi_head_attention _triton_scaled_dot_attention",
    "only tests call it, to learn a kernel's dropout mask": "_fill_mem_eff_dropout_mask",
    "it computes nothing": "permute record_stream",
    "its weights' gradients depend on every sequence and step": (
        "_cudnn_rnn_backward miopen_rnn_backward lstm_mps_backward"
    ),
}
# Why an op has no rule, or is not judged in parts.
REASONS = {op: reason for reason, ops in _REASONS.items() for op in ops.split()}


@dataclass(frozen=True)
class Entry:
    """The overloads of an op that are in the same state."""

    name: str
    devices: tuple[str, ...]
    state: str

    @property
    def reason(self):
        return REASONS.get(self.name.partition(".")[0])


def _dispatch_keys():
    """By overload. The file is regular enough to be read without a YAML parser, which the tests lack."""
    text = re.sub(r"#.*", "", DECLARATIONS.read_text())
    blocks = {block.partition("(")[0]: block for block in re.split(r"^- func: ", text, flags=re.MULTILINE)[1:]}

    def keys(block):
        table = re.search(r"^  dispatch:\s*\n((?: {3,}.*\n|\s*\n)*)", block, re.MULTILINE)
        own = (
            set(re.findall(r"\w+", " ".join(re.findall(r"^ +([\w, ]+):", table[1], re.MULTILINE)))) if table else set()
        )
        delegate = re.search(r"structured_delegate: (\S+)", block)
        is_generated = "ufunc_inner_loop" in block
        return own | (keys(blocks[delegate[1]]) if delegate else set()) | ({"CPU"} if is_generated else set())

    return {name: keys(block) for name, block in blocks.items()}


def _state(op):
    schema = describe_op(op)
    if schema.rule is None or schema.base in OPAQUE:
        return NO_RULE
    return IN_PARTS if schema.rule.elementwise or schema.rule.splits else WHOLE


def entries():
    found = {}
    for name, keys in _dispatch_keys().items():
        if "CPU" not in keys and keys & set(DEVICES):
            base, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            by_state = found.setdefault(describe_op(op).base, {})
            by_state.setdefault(_state(op), (name, set()))[1].update(keys)
    return [
        Entry(first if len(by_state) > 1 else base, tuple(each for each in DEVICES if each in keys), state)
        for base, by_state in sorted(found.items())
        for state, (first, keys) in by_state.items()
    ]
