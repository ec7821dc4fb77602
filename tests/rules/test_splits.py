"""Each split, cut finely: a sound call passes, and a wrong element of any result is found in its place."""

from dataclasses import replace

import pytest
import stand_ins
import torch
from checking import checked_with
from stand_ins import FLOAT8
from torch.utils._pytree import tree_leaves, tree_map_only

from ulprit.judging.bounds import blockwise
from ulprit.rules.parts import Division

aten = torch.ops.aten
ALL, ONES, NONE = [True] * 3, [1, 1], [0, 0]
CASES = {}


def case(name, op, make, kernel=None, unjudged=0, **options):
    """`make(r)` gives the arguments, where r draws a tensor of some shape. The last `unjudged` results are scratch."""
    CASES[f"{op}{name and '-'}{name}"] = (
        op,
        make,
        kernel or (lambda op, *args, **kw: op(*args, **kw)),
        unjudged,
        options,
    )


def integers(end, *shape, dtype=torch.long):
    return torch.randint(end, shape, dtype=dtype)


def positive(*shape):
    return torch.rand(shape) + 0.5


def float8(*shape):
    return torch.randn(shape).to(FLOAT8)


case("", "linear_backward", lambda r: (r(3, 7, 20), r(3, 7, 9), r(9, 20), ALL), stand_ins.linear_backward)
case("", "mm.dtype", lambda r: (r(19, 40), r(40, 21), torch.float32), stand_ins.with_out_dtype)
case("", "bmm.dtype", lambda r: (r(3, 9, 40), r(3, 40, 7), torch.float32), stand_ins.with_out_dtype)
case("", "addmm.dtype", lambda r: (r(21), r(19, 40), r(40, 21), torch.float32), stand_ins.with_out_dtype, alpha=2)
case("", "_addmm_activation", lambda r: (torch.randn(21), torch.randn(19, 40), torch.randn(40, 21)), use_gelu=True)
case("", "_int_mm", lambda r: (integers(99, 24, 32, dtype=torch.int8), integers(99, 32, 24, dtype=torch.int8)))
case("", "_weight_int8pack_mm", lambda r: (r(9, 64), integers(99, 21, 64, dtype=torch.int8), r(21) / 64))
case(
    "",
    "_weight_int4pack_mm_for_cpu",
    lambda r: (r(3, 64), aten._convert_weight_to_int4pack_for_cpu(integers(16, 80, 64).int(), 2), 32, r(2, 80, 2)),
)


def _scaled(op, a, b, rows, columns, bias, _, dtype, *rest):
    rows, columns = (each.reshape(1, 1) if each.numel() == 1 else each for each in (rows, columns))
    columns = columns.repeat_interleave(128, 1)[:, : b.shape[1]] if columns.shape[1] == 2 else columns
    return stand_ins.scaled_product(a, b, rows, columns.T, bias).to(dtype)


for _name, _shapes in {"tensor": ((), ()), "rows": ((40, 1), (1, 144)), "blocks": ((40, 2), (2, 2))}.items():
    case(
        _name,
        "_scaled_mm",
        lambda r, shapes=_shapes: (
            float8(40, 256),
            float8(256, 144),
            *(positive(*each) for each in shapes),
            r(144),
            None,
            r(1).dtype,
        ),
        _scaled,
    )


def _by_recipe(name, plain, stored, recipes, swizzle=0):
    """`plain` draws both factors' scales by line and block, and `stored` lays each out."""
    scales = []

    def make(r):
        scales[:] = plain()
        rows, columns = (
            [[lay_out(each)], [recipe], [swizzle]]
            for each, lay_out, recipe in zip(scales, stored, recipes, strict=True)
        )
        return float8(136, 256), float8(256, 256), *rows, *columns, None, r(1).dtype

    case(name, "_scaled_mm_v2", make, lambda op, a, b, *rest: stand_ins.scaled_product(a, b, *scales).to(rest[7]))


def _powers():
    return [(integers(5, lines, 8, dtype=torch.uint8) + 125).view(torch.float8_e8m0fnu) for lines in (136, 256)]


def _in_squares(scales):
    return torch.cat([scales[::128].T, torch.zeros(2, 2)])


_by_recipe("rows", lambda: [positive(136, 1), positive(256, 1)], [torch.clone, torch.t], [1, 1])
_by_recipe("1x128", lambda: [positive(136, 2), positive(256, 2)], [torch.clone] * 2, [4, 4])
_by_recipe(
    "128x128", lambda: [positive(136, 2), positive(2, 2).repeat_interleave(128, 0)], [torch.clone, _in_squares], [4, 5]
)
_by_recipe("1x32", _powers, [torch.clone] * 2, [3, 3])
_by_recipe("swizzled", _powers, [stand_ins.swizzled] * 2, [3, 3], swizzle=1)

ENDS = torch.tensor([16, 16, 48], dtype=torch.int32)
GROUPED = {
    "rows": ((48, 16), (3, 16, 24), (48,), (3, 24), ENDS),
    "columns": ((3, 24, 16), (16, 48), (3, 24), (48,), ENDS),
    "terms": ((24, 48), (48, 16), (72,), (48,), ENDS),
    "batches": ((3, 24, 16), (3, 16, 8), (3, 24), (3, 8), None),
}
for _name, (_a, _b, _rows, _columns, _ends) in GROUPED.items():
    case(_name, "_grouped_mm", lambda r, a=_a, b=_b, ends=_ends: (r(*a), r(*b), ends))
    case(
        _name,
        "_scaled_grouped_mm",
        lambda r, s=GROUPED[_name]: (
            float8(*s[0]),
            float8(*s[1]),
            positive(*s[2]),
            positive(*s[3]),
            s[4],
            None,
            None,
            torch.bfloat16,
        ),
        lambda op, *args: stand_ins.grouped_product(*args[:5]).bfloat16(),
    )
case(
    "",
    "_scaled_grouped_mm_v2",
    lambda r: (
        float8(48, 16),
        float8(3, 16, 24),
        [positive(48)],
        [1],
        [],
        [positive(3, 24)],
        [1],
        [],
        ENDS,
        None,
        torch.bfloat16,
    ),
    lambda op, a, b, *rest: stand_ins.grouped_product(a, b, rest[0][0], rest[3][0], rest[6]).bfloat16(),
)

case(
    "",
    "_fused_rms_norm_backward",
    lambda r: (r(3, 7, 20), r(3, 7, 20), [20], positive(3, 7, 1), r(20), ALL[:2]),
    stand_ins.rms_norm_backward,
)
case("", "native_group_norm", lambda r: (r(2, 15, 4, 5), r(15), r(15), 2, 15, 20, 3, 1e-5))
case(
    "",
    "native_group_norm_backward",
    lambda r: (r(2, 15, 4, 5), r(2, 15, 4, 5), r(2, 3), r(2, 3).abs(), r(15), 2, 15, 20, 3, ALL),
)
case("", "batch_norm_stats", lambda r: (r(3, 7, 20), 1e-5), stand_ins.batch_norm_stats)
case("", "batch_norm_elemt", lambda r: (r(3, 7, 20), *positive(4, 7), 1e-5), stand_ins.batch_norm_elemt)
case(
    "",
    "batch_norm_backward_reduce",
    lambda r: (r(3, 7, 20), r(3, 7, 20), *positive(3, 7), *ALL),
    stand_ins.batch_norm_backward_reduce,
)
case(
    "",
    "batch_norm_backward_elemt",
    lambda r: (r(3, 7, 20), r(3, 7, 20), *positive(5, 7), torch.tensor([60, 40], dtype=torch.int32)),
    stand_ins.batch_norm_backward_elemt,
)

case("", "_thnn_fused_lstm_cell", lambda r: (r(9, 20), r(9, 20), r(9, 5), r(20), r(20)), stand_ins.lstm_cell)
case(
    "",
    "_thnn_fused_lstm_cell_backward_impl",
    lambda r: (*r(4, 9, 5), r(9, 20).sigmoid(), True),
    stand_ins.lstm_cell_backward,
)
case("", "_thnn_fused_gru_cell_backward", lambda r: (r(9, 5), r(9, 25).sigmoid(), True), stand_ins.gru_cell_backward)
for _first in (False, True):
    case(
        "batch_first" * _first,
        "_cudnn_rnn",
        lambda r, first=_first: (
            torch.randn(5, 5, 4),
            [each.detach() for each in torch.nn.LSTM(4, 6, 2).parameters()],
            *(4, None, *torch.randn(2, 2, 5, 6), 2, 6, 0, 2, first, 0.0, False, False, [], None),
        ),
        stand_ins.cudnn_lstm,
        unjudged=2,
    )

case(
    "",
    "_mps_convolution",
    lambda r: (r(3, 4, 6, 6), r(6, 4, 3, 3), r(6), ONES, ONES, ONES, 1),
    stand_ins.direct_convolution,
)
case(
    "depthwise",
    "cudnn_convolution",
    lambda r: (r(2, 6, 6, 6), r(6, 1, 3, 3), ONES, ONES, ONES, 6, *ALL),
    stand_ins.direct_convolution,
)
case(
    "",
    "_conv_depthwise2d",
    lambda r: (r(2, 6, 6, 6), r(6, 1, 3, 3), [3, 3], r(6), ONES, ONES, ONES),
    stand_ins.depthwise_convolution,
)
CONVOLUTIONS = {
    "cudnn_convolution_transpose": (
        lambda r: (r(2, 4, 9, 11), r(4, 6, 3, 4), [1, 2], [1, 0], [2, 3], [1, 2], 1, *ALL),
        stand_ins.transposed_convolution,
    ),
    "cudnn_convolution_add_relu": (
        lambda r: (r(2, 4, 30, 28), r(6, 4, 3, 3), r(2, 6, 15, 28), 0.5, r(6), [2, 1], [1, 2], [1, 2], 1),
        stand_ins.convolution_add_relu,
    ),
    "mps_convolution_backward": (
        lambda r: (r(2, 4, 30, 21), r(2, 6, 15, 21), r(6, 2, 3, 3), ONES, [2, 1], ONES, 2, ALL),
        stand_ins.mps_convolution_backward,
    ),
}
for _op, (_make, _kernel) in CONVOLUTIONS.items():
    case("", _op, _make, _kernel)
    case("tiles", _op, _make, _kernel)
case(
    "depthwise",
    "convolution_backward",
    lambda r: (*r(2, 2, 6, 5, 5), r(6, 1, 3, 3), [6], ONES, ONES, ONES, False, NONE, 6, ALL),
)
for _name in ("transposed", "transposed-tiles"):
    case(
        _name,
        "convolution_backward",
        lambda r: (r(2, 6, 32, 31), r(2, 4, 16, 16), r(4, 6, 3, 3), [6], [2, 2], ONES, ONES, True, [1, 0], 1, ALL),
    )

case("", "upsample_nearest2d_backward", lambda r: (r(3, 4, 6, 8), [6, 8], [3, 4, 3, 4]))
case("", "upsample_linear1d", lambda r: (r(3, 4, 6), [11], False))
case("", "grid_sampler_2d", lambda r: (torch.randn(3, 4, 6, 6), torch.rand(3, 5, 5, 2), 0, 0, False))
case(
    "",
    "grid_sampler_2d_backward",
    lambda r: (*torch.randn(2, 5, 4, 5, 5), torch.rand(5, 5, 5, 2), 0, 0, False, ALL[:2]),
)
case("", "mse_loss_backward", lambda r: (r(1)[0], *r(2, 9, 7), 1))
case("", "huber_loss", lambda r: (*r(2, 9, 7), 0, 1.0))
case(
    "",
    "nll_loss2d_backward",
    lambda r: (r(1)[0], r(2, 3, 4, 5), integers(3, 2, 4, 5), None, 1, -100, r(1)[0].abs() + 1),
)
case(
    "",
    "_ctc_loss",
    lambda r: (torch.randn(9, 5, 4).log_softmax(2), integers(3, 12) + 1, [9, 8, 9, 7, 9], [2, 3, 1, 4, 2]),
    unjudged=1,
)


def _ctc_gradient(r):
    inputs = torch.randn(9, 5, 4).log_softmax(2), integers(3, 5, 4) + 1, [9, 8, 9, 8, 9], [2, 3, 1, 4, 2]
    return torch.randn(5), *inputs, *aten._ctc_loss(*inputs), 0


case("", "_ctc_loss_backward", _ctc_gradient)
case("", "stack", lambda r: (list(r(3, 5, 7)), 1))
case("", "roll", lambda r: (r(5, 6, 7), [2], [1]))
case("", "flip", lambda r: (r(5, 6, 7), [-1]))
case("", "repeat", lambda r: (r(6, 7), [2, 1, 3]))
case("", "slice_backward", lambda r: (r(5, 3, 7), [5, 6, 7], 1, 0, 6, 2))
case("", "select_backward", lambda r: (r(5, 7), [5, 6, 7], 1, 2))
case("", "slice_scatter", lambda r: (r(5, 6, 7), r(5, 2, 7), 1, 1, 3))
case("", "pixel_shuffle", lambda r: (r(5, 8, 3, 3), 2))
case("", "_chunk_cat", lambda r: ([r(7, 3), r(5), r(4, 2, 2)], 0, 3))
case("", "split_with_sizes_copy", lambda r: (r(2, 30), [9, 14, 7], 1))
case("", "t_copy", lambda r: (r(6, 9),))
case("", "transpose_copy.int", lambda r: (r(5, 6, 7), 0, -1))
case("", "permute_copy", lambda r: (r(5, 6, 7), [1, 2, 0]))
case("", "slice_copy.Tensor", lambda r: (r(200), 0, 3, 190, 2))
case("", "select_copy.int", lambda r: (r(5, 6, 7), 1, -2))
case("", "narrow_copy", lambda r: (r(9, 7), 0, 2, 6))
case("", "diagonal_copy", lambda r: (r(6, 7, 8), 1, 0, 2))
case("", "unfold_copy", lambda r: (r(40), 0, 6, 3))
case("", "expand_copy", lambda r: (r(6, 1), [3, -1, 5]), implicit=True)
case("", "squeeze_copy.dim", lambda r: (r(6, 1, 7), 1))
case("", "unsqueeze_copy", lambda r: (r(6, 7), 1))
case("", "view_copy", lambda r: (r(6, 10), [4, -1, 3]))
case("transposed", "view_copy", lambda r: (r(6, 10).T, [5, 2, 6]))
case("", "view_copy.dtype", lambda r: (r(9, 6), torch.int32))
case("", "as_strided_copy", lambda r: (r(9, 12).T, [7, 6], [13, 2], 5))
case("", "split_copy.Tensor", lambda r: (r(9, 7), 3, 1))
case("", "unbind_copy.int", lambda r: (r(6, 3, 7), 1))
case("", "view_as_complex_copy", lambda r: (torch.randn(6, 7, 2),))
case("", "view_as_real_copy", lambda r: (torch.randn(6, 7, dtype=torch.complex64),))
for _op in ("detach_copy", "alias_copy", "lift_fresh_copy", "_neg_view_copy"):
    case("", _op, lambda r: (r(6, 9),))
case("integers", "index.Tensor", lambda r: (r(5, 6, 7), [integers(5, 4, 1), integers(6, 3)]))
case("mask", "index.Tensor", lambda r: (r(5, 6, 7), [None, torch.arange(6) % 2 == 0]))
case("", "index_put", lambda r: (torch.randn(6, 9), [integers(6, 8)], torch.randn(8, 9), True))
case("", "index_add", lambda r: (r(6, 9), 0, integers(6, 8), r(8, 9)))
case("", "sort.stable", lambda r: (r(6, 9),), stable=True)
case("", "aminmax", lambda r: (r(6, 9),), dim=1)


@pytest.fixture
def counts(monkeypatch):
    """Cuts every call into several parts, and lists how many each call got."""
    divisions_of, seen = blockwise.divisions_of, []

    def finer(call, division):
        while division.count < 5 and division.split.grain > 1:
            division = Division(call, replace(division.split, grain=division.split.grain // 2))
        return division

    def finely(call, rule):
        divisions = [finer(call, each) for each in divisions_of(call, rule)]
        seen.append(sum(each.count for each in divisions))
        return divisions

    monkeypatch.setattr(blockwise, "divisions_of", finely)
    monkeypatch.setattr(blockwise, "GRAIN", 0)
    monkeypatch.setattr(blockwise, "LARGEST_WHOLE", 0)
    monkeypatch.setattr("ulprit.rules.recurrent.cells.UNITS_AT_ONCE", 20)
    monkeypatch.setattr("ulprit.rules.movement.view_copies.REGION", 10)
    return seen


def run(op, kernel, args, **options):
    args = tree_map_only(torch.Tensor, lambda each: each.to("sim"), args)
    base, _, overload = op.partition(".")
    function = getattr(getattr(aten, base), overload or "default")
    return checked_with({base: kernel}, function, *args, **options)


def spoiling(kernel, which, places):
    """One element of that result is wrong, two thirds of the way along each axis."""

    def spoiled(*args, **options):
        results = kernel(*args, **options)
        result = tree_leaves(results)[which]
        index = tuple(2 * size // 3 for size in result.shape)
        result[index] += result.abs().max() / 4 if result.is_floating_point() else 1
        places.append(list(index))
        return results

    return spoiled


def assert_found(report, places):
    assert report.verdict == "bug", str(report)
    assert (report.findings[0].example.wrong, report.findings[0].example.index) == (1, places[0]), str(report)


@pytest.mark.parametrize("name", CASES)
def test_parts_pass_a_sound_call_and_find_a_wrong_element_of_each_result(name, counts, monkeypatch):
    op, make, kernel, unjudged, options = CASES[name]
    if name.endswith("tiles"):
        monkeypatch.setattr("ulprit.rules.spatial.splits.LARGE_IMAGE", 0)
    torch.manual_seed(0)
    args, results = make(lambda *shape: torch.randn(shape).bfloat16()), []

    def noting(*args, **options):
        results.append(kernel(*args, **options))
        return results[-1]

    report = run(op, noting, args, **options)
    assert not report.findings and report.verdict in ("exact", "rounding"), str(report)
    assert counts[0] > 1
    for which in range(len(tree_leaves(results[0])) - unjudged):
        report = run(op, spoiling(kernel, which, places := []), args, **options)
        assert report.verdict == "bug", (which, str(report))
        if not op.startswith(("sort", "_cudnn_rnn")):  # where a wrong element makes others wrong
            assert_found(report, places)


@pytest.mark.parametrize("shape", [(21, 40), (3, 7, 40), (2, 3, 4, 40)])
def test_linear_as_one_kernel_even_in_a_sample(shape, counts, monkeypatch):
    monkeypatch.setattr("ulprit.frontends.torch.watcher._is_composite", lambda op, device: False)
    torch.manual_seed(0)
    args, places = (torch.randn(shape), torch.randn(33, 40), torch.randn(33)), []
    with torch.inference_mode():
        assert not run("linear", lambda op, *args: op(*args), args).findings
        assert counts[0] > 1
        monkeypatch.setattr("ulprit.frontends.torch.screening.host.FIRST_WORK", 1)
        monkeypatch.setattr(Division, "sample", lambda *_: [])  # only the checksum points to the row
        kernels = {each: spoiling(lambda op, *args: op(*args), 0, places) for each in ("mm", "addmm")}
        report = checked_with(kernels, aten.linear, *(each.to("sim") for each in args))
    assert (report.verdict, report.findings[0].op) == ("bug", "aten.linear.default"), str(report)


@pytest.mark.parametrize("fault", [None, "gradient", "flag missed", "flag raised"])
def test_unscaling_many_gradients(fault, counts):
    def kernel(op, grads, flag, scale):
        op(grads, flag, scale)
        if fault == "gradient":
            grads[1][5, 3] *= 1.001
        elif fault:
            flag.copy_(1 - flag)

    torch.manual_seed(0)
    grads = [torch.randn(30), torch.randn(7, 9), torch.randn(()), torch.randn(0), torch.randn(2, 3, 8)]
    grads[-1][1, 2, 3] = 1.0 if fault == "flag raised" else torch.inf
    report = run("_amp_foreach_non_finite_check_and_unscale_", kernel, (grads, torch.zeros(1), torch.tensor(0.3)))
    assert report.verdict in (("bug",) if fault else ("exact", "rounding")), str(report)
    assert counts[0] > len(grads)
    assert fault != "gradient" or report.findings[0].example.index == [5, 3]
