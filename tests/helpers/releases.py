"""What some releases of PyTorch lack, and the tests that cannot run without it."""

from fnmatch import fnmatchcase

import torch
from torch.nn.attention import SDPBackend


def _takes_flash_kernel(query_heads=2, **options):
    query, key = torch.ones(1, query_heads, 8, 8), torch.ones(1, 2, 8, 8)
    return torch._fused_sdp_choice(query, key, key, **options) == int(SDPBackend.FLASH_ATTENTION)


def _has_half_smooth_l1_gradient():
    x = torch.ones(2, dtype=torch.float16)
    try:
        torch.ops.aten.smooth_l1_loss_backward(x, x, x, 0, 1.0)
    except RuntimeError:
        return False
    return True


CPU_ATTENTION_GROUPS_HEADS = _takes_flash_kernel(4, enable_gqa=True)
ELU_CANCELS = torch.nn.functional.elu(torch.tensor(-1e-30)).item() == 0  # which ulprit reports
_RELEASE = ".".join(torch.__version__.split(".")[:2])
_FIXED_IN_2_14 = (
    *("hyperbolic_functions_overflow", "lstsq_misjudges", "embedding_bag_divides", "fused_sgd_skips"),
    *("eager_sinh_vector_overflow", "eager_embedding_bag_freq", "eager_fused_sgd_bf16", "eager_ldexp_grad"),
    "ldexp_has_no_gradient",
)

# Whether it is lacking, what, and patterns for the tests' names.
_GAPS = [
    (
        not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "CPU"),
        "a float8 product on the CPU",
        ["test_float8[[]*", "*without_its_fault*float8_product*"],
    ),
    (
        _RELEASE == "2.11",
        "a scale for each row in the CPU's float8 product",
        ["test_float8[[]scale_shapes1*", "*without_its_fault*float8_product*"],
    ),
    (_RELEASE == "2.11", "the shapes of a plug-in's attention gradients", ["test_ordinary_sizes_are_sampled*"]),
    (_RELEASE == "2.11", "*args in its release of Triton", ["*the_programs_tensors[[]_any_number*"]),
    (
        _RELEASE == "2.11" and not torch.cuda.is_available(),
        "a way to wrap an interpreted Triton kernel",
        ["test_a_triton_op"],
    ),
    (not hasattr(torch.ops.aten, "_grouped_mm"), "grouped products", ["test_grouped_products*"]),
    (not _has_half_smooth_l1_gradient(), "smooth_l1's gradient in float16", ["*losses-flipped_bit_in_a*-float16]"]),
    (not CPU_ATTENTION_GROUPS_HEADS, "grouped heads in the CPU's attention", ["*without_its_fault*grouped_heads*"]),
    (
        not _takes_flash_kernel(attn_mask=torch.ones(8, 8).T),
        "transposed masks in the CPU's attention",
        ["*without_its_fault*transposed_mask*"],
    ),
    (
        _RELEASE == "2.6",
        "an ldexp of its own, which is a product with a power there",
        ["*eager_ldexp*", "*[[]ldexp_*"],
    ),
    (
        torch.backends.cpu.get_cpu_capability() != "AVX512",
        "this bug without AVX-512",
        ["*gelu_of_infinity_is_nan*"],
    ),
    (True, "a result that repeats for this bug", ["*sampling_a_large_16_bit_image*"]),
    (_RELEASE == "2.6", "this bug", ["*infinite_score_gives_zeros*"]),
    (_RELEASE == "2.6", "scalars beyond int64", ["*sub_with_a_huge_alpha*", "*scalar_beyond_int64*"]),
    (
        not hasattr(torch.library, "get_kernel"),
        "kernels that can be wrapped, to plant a fault in a collective",
        ["test_a_simulated_fault_under_a_budget*", "test_on_a_simulated_stream_the_host*"],
    ),
    (_RELEASE == "2.6", "FSDP2 on the CPU", ["*would_change[[]fsdp2-*", "test_the_copies_of_fsdp2*"]),
    (
        _RELEASE == "2.6",
        "kernels that can be wrapped, so a check changes some last bits",
        ["*would_change[[]no_grad-*", "*would_change[[]backward-*", "*autocast_inside_a_kernel*"],
    ),
    (
        _RELEASE == "2.6",
        "guards that hold under a dispatch mode, so a check makes it compile again on every call",
        ["*of_an_inconclusive_graph*", "*leaves_another_threads_draws*", "*mask_that_is_drawn_anew*"],
    ),
    (_RELEASE in ("2.6", "2.14"), "this symptom: the repro gives NaN", ["*polynomials_of_nan_are_arbitrary*"]),
    (_RELEASE == "2.14", "this bug", [f"*[[]{name}*" for name in _FIXED_IN_2_14]),
]


def reason_to_skip(test_name):
    for is_lacking, what, patterns in _GAPS:
        if is_lacking and any(fnmatchcase(test_name, pattern) for pattern in patterns):
            return f"PyTorch {torch.__version__} lacks {what}"
    return None
