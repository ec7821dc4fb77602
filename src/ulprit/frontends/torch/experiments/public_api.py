"""Ways in which a user might have written an op. Which of them really is that op is found by running them."""

from __future__ import annotations

from collections.abc import Iterator

from ulprit.frontends.torch.experiments.source import call
from ulprit.frontends.torch.runtime.schema import Schema

FUNCTIONAL = "torch.nn.functional"

# Where the public function takes other arguments than the op. Fields are the op's own arguments.
_ATTENTION = (
    f"{FUNCTIONAL}.scaled_dot_product_attention({{query}}, {{key}}, {{value}}, {{attn_mask}}, 0.0, {{is_causal}}"
)
_CONVOLUTION = "{input}, {weight}, {bias}, {stride}, {padding}"
SPELLINGS = {
    "convolution": [
        *(f"{FUNCTIONAL}.conv{n}d({_CONVOLUTION}, {{dilation}}, {{groups}})" for n in (1, 2, 3)),
        *(
            f"{FUNCTIONAL}.conv_transpose{n}d({_CONVOLUTION}, {{output_padding}}, {{groups}}, {{dilation}})"
            for n in (1, 2, 3)
        ),
    ],
    "_scaled_dot_product_flash_attention_for_cpu": [f"{_ATTENTION}, scale={{scale}})"],
    "native_group_norm": [f"{FUNCTIONAL}.group_norm({{input}}, {{group}}, {{weight}}, {{bias}}, {{eps}})"],
    "native_batch_norm": [
        f"{FUNCTIONAL}.batch_norm({{input}}, {{running_mean}}, {{running_var}}, {{weight}}, {{bias}}, {{training}}, "
        "{momentum}, {eps})"
    ],
    "_softmax": ["torch.softmax({self}, {dim})"],
    "_log_softmax": ["torch.log_softmax({self}, {dim})"],
    "_to_copy": ["{self}.to({device}, {dtype}, copy=True)"],
    "_local_scalar_dense": ["{self}.item()"],
    "_linalg_solve_ex": ["torch.linalg.solve({A}, {B}, left={left})"],
    "_linalg_svd": ["torch.linalg.svd({A}, {full_matrices})"],
    "_linalg_eigh": ["torch.linalg.eigh({A}, {UPLO})"],
    "_fft_r2c": ["torch.fft.rfftn({self}, dim={dim})"],
    "_fft_c2c": ["torch.fft.fftn({self}, dim={dim})", "torch.fft.ifftn({self}, dim={dim})"],
    "_fft_c2r": ["torch.fft.irfftn({self}, [{last_dim_size}], {dim})"],
    "_cdist_forward": ["torch.cdist({x1}, {x2}, {p})"],
}


def public_spellings(schema: Schema, args: list[str], keywords: dict[str, str]) -> Iterator[str]:
    given = {**{name: repr(value) for name, value in schema.defaults.items()}, **keywords}
    given.update(zip(schema.positional, args, strict=False))
    yield from (template.format_map(given) for template in SPELLINGS.get(schema.base, ()))
    name = schema.name.split(".")[1].lstrip("_").removeprefix("native_")
    package, _, rest = name.partition("_")
    if package in ("linalg", "special", "fft"):
        yield call(f"torch.{package}.{rest}", args, keywords)
    if not name.endswith("_"):
        yield call(f"torch.{name}", args, keywords)
        yield call(f"{FUNCTIONAL}.{name}", args, keywords)
    if args:
        yield call(f"{args[0]}.{name}", args[1:], keywords)
