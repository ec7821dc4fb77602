"""Kernels without a reference: simulated mistakes are accused, and lawful kernels are not."""

import gc

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from checking import accusations, checked
from triton_kernels import DEVICE, IS_INTERPRETED, randn, with_slack

pytestmark = [] if IS_INTERPRETED else [pytest.mark.gpu]
in_a_fixed_order = pytest.mark.skipif(not IS_INTERPRETED, reason="a device may never take another order")


def of_launches(report):
    return [each for each in report.findings if each.op.startswith("triton.")]


def sole_bug(program, *args, **kwargs):
    report = checked(program, *args, **kwargs)
    assert [each.verdict for each in accusations(report)] == ["bug"], str(report)
    return accusations(report)[0]


def sole_remark(program, *args, **kwargs):
    report = checked(program, *args, **kwargs)
    assert not accusations(report) and not report.own_failures, str(report)
    [finding] = of_launches(report)
    return finding


def trained(*options):
    x, weight = randn(12, 40).requires_grad_(), randn(40).requires_grad_()
    kernels.Norm.apply(x, weight, *options).backward(randn(12, 40))
    return weight - 0.1 * weight.grad


SOUND = {
    "add": lambda: kernels.added(randn(300), randn(300)),
    "add in place": lambda: kernels.added(x := randn(300), x, x),
    "add of integers": lambda: kernels.added(x := torch.arange(300, device=DEVICE), x),
    "add of nothing": lambda: kernels.added(randn(0), randn(0)),
    "softmax": lambda: kernels.softmaxed(randn(5, 37, dtype=torch.float16)),
    "softmax into a view": lambda: kernels.softmaxed(randn(5, 37), randn(5, 100)[:, 3:40]),
    "norm with atomics": lambda: trained("atomics"),
    "norm with a lock": lambda: trained("lock"),
    "matmul": lambda: kernels.multiplied(randn(40, 50), randn(50, 20)),
    "dropout": lambda: kernels.dropped(randn(300)),
    "cross entropy": lambda: kernels.entropy_of(randn(6, 50)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_is_looked_at_and_neither_accused_nor_passed(name):
    report = checked(lambda: SOUND[name]().sum())
    found = of_launches(report)
    assert found == report.findings and report.coverage.unchecked == len(found) > 0, str(report)
    assert all(each.kind == "no-reference" and "On copies" in each.summary for each in found), str(report)


def test_a_store_without_a_mask_is_a_stray_write_with_its_line():
    bug = sole_bug(kernels.added, randn(100), randn(100), with_slack(randn(100)), FAULT="no mask")
    assert (bug.op, bug.kind) == ("triton.add", "stray-write")
    assert "28 elements outside its output out" in bug.summary and "28 past its end" in bug.evidence[0]
    assert bug.where.code.startswith("add[") and bug.library is None
    assert "no repro" in bug.diagnosis.notes[0]


def test_a_store_without_a_mask_into_the_rest_of_a_storage():
    bug = sole_bug(kernels.added, randn(100), randn(100), randn(500)[:100], FAULT="no mask")
    assert bug.kind == "stray-write" and "block of 128" in bug.evidence[0]


def test_a_store_without_a_mask_between_the_rows_of_a_view():
    bug = sole_bug(kernels.softmaxed, randn(5, 37), randn(5, 100)[:, :37], FAULT="no mask")
    assert bug.kind == "stray-write" and "135 elements" in bug.summary


def test_a_storage_that_is_padded_to_whole_blocks_leaves_a_doubt():
    assert sole_remark(kernels.added, randn(100), randn(100), randn(128)[:100], FAULT="no mask").is_a_doubt


@pytest.mark.parametrize("view", [lambda: randn(600)[::2], lambda: randn(10, 50)[:, :30]])
def test_ignored_strides(view):
    bug = sole_bug(kernels.added, randn(300), randn(300), view())
    assert bug.kind == "stray-write" and "as if it were contiguous" in bug.evidence[0]


@pytest.mark.parametrize("part", [lambda x: x[0], lambda x: x[:, :20], lambda x: x[0, 0], lambda x: x[:2]])
def test_a_view_may_stand_for_its_storage(part):
    remark = sole_remark(lambda: kernels.increment[(3,)](part(randn(6, 50)), 300))
    assert remark.kind == "inconclusive" and "outside its arguments" in remark.summary


def test_and_a_first_row_for_a_block_of_rows():
    remark = sole_remark(lambda: kernels.increment[(1,)](randn(4, 64)[0], 128))
    assert remark.kind == "inconclusive"


def test_a_load_without_a_mask():
    bug = sole_bug(kernels.softmaxed, with_slack(randn(5, 37)), FAULT="no mask on the load")
    assert bug.kind == "uninitialized-read"
    assert bug.summary == "37 of 185 elements of out depend on memory outside x"


@triton.jit
def discarding(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.where(at < n, tl.load(x + at), 0.0), 0))


def test_what_is_read_beyond_a_tensor_and_discarded_is_no_fault():
    assert sole_remark(lambda: discarding[(1,)](with_slack(randn(100)), randn(1), 100, 128)).kind == "no-reference"


def summed(new):
    out = new(1, device=DEVICE)
    kernels.total[(5,)](randn(300), out, 300)
    return out


def test_an_accumulator_that_was_never_zeroed():
    bug = sole_bug(summed, torch.empty)
    assert (bug.op, bug.kind) == ("triton.total", "uninitialized-read") and "memory of out" in bug.summary
    assert sole_remark(summed, torch.ones).kind == "no-reference"


def test_an_unzeroed_accumulator_beside_a_sound_result_counts_once_it_is_used():
    bug = sole_bug(trained, "atomics", torch.empty_like)
    assert (bug.op, bug.kind) == ("triton.norm_backward", "uninitialized-read") and "memory of dw" in bug.summary


@triton.jit
def counting(x, out, spare, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(spare + at, tl.load(spare + at) + 1)
    tl.store(out + at, tl.load(x + at) * 2)


def test_scratch_that_depends_on_unwritten_memory_is_no_fault():
    def program():
        counting[(1,)](randn(64), out := torch.empty(64, device=DEVICE), torch.empty(64, device=DEVICE), 64)
        gc.collect()  # the interpreter keeps its arguments in a cycle
        return out.sum()

    assert sole_remark(program).kind == "no-reference"


def partly_written():
    out = torch.empty(300, device=DEVICE)
    kernels.add[(300 // 128,)](randn(300), randn(300), out, 300)
    return out


@pytest.mark.parametrize("use", [torch.sum, lambda out: kernels.added(out, randn(300))])
def test_an_output_that_is_partly_unwritten_and_then_used(use):
    bug = sole_bug(lambda: use(partly_written()))
    assert bug.kind == "uninitialized-read"
    assert bug.evidence[-1].startswith("triton.add at ") and "44 of 300 elements of out unwritten" in bug.evidence[-1]


def test_an_output_may_be_written_in_part_or_in_turns():
    def program():
        partly_written()[:256].sum()
        out = partly_written()
        kernels.added(randn(44), randn(44), out[256:])
        kernels.added(partly_written(), out)[:256].sum()

    assert not accusations(checked(program))


def test_a_result_that_equals_the_marker_is_not_taken_for_unwritten():
    def program():
        x = torch.full((300,), -3 * 2.0**-24, dtype=torch.float16, device=DEVICE)
        return (kernels.added(x, torch.zeros_like(x)) * 1024).sum()

    assert not accusations(checked(program))


@in_a_fixed_order
def test_a_race_between_programs():
    bug = sole_bug(lambda: kernels.shift[(5,)](randn(300), 300))
    assert bug.summary == "two launches on the same inputs differ in 4 of 300 elements of x"


@triton.jit
def total_without_atomics(x, out, BLOCK: tl.constexpr):
    tl.store(out, tl.load(out) + tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)), 0))


@in_a_fixed_order
def test_a_forgotten_atomic_is_a_race_even_where_the_interpreter_gets_the_right_sum():
    out = torch.zeros(1)
    bug = sole_bug(lambda: total_without_atomics[(4,)](torch.ones(256), out, 64))
    assert out.item() == 256 and (bug.example.got, bug.example.expected) == ("128", "256")


@triton.jit
def nearly_the_same(x, out):
    tl.store(out, tl.load(x) * (1 + tl.program_id(0) * 1.2e-7))


@in_a_fixed_order
def test_programs_that_store_one_value_but_for_rounding_are_not_accused():
    assert "last bits" in sole_remark(lambda: nearly_the_same[(2,)](torch.ones(1), torch.zeros(1))).summary


@in_a_fixed_order
def test_float_atomics_may_change_the_last_bits():
    assert "atomics' last bits" in of_launches(checked(trained, "atomics"))[1].summary


@in_a_fixed_order
def test_equal_indices_and_tickets_are_not_called_a_race():
    index, count = torch.tensor([0, 1, 1, 2]), torch.zeros(1, dtype=torch.int32)
    assert "equal indices" in sole_remark(lambda: kernels.scatter[(4,)](randn(4), index, randn(3))).summary
    assert "order of its atomics" in sole_remark(lambda: kernels.compact[(20,)](randn(20), count, randn(20))).summary


@triton.jit
def through_a_table(table, like):
    target = tl.load(table).to(like.dtype)
    tl.store(target, tl.load(target) + 1)


@triton.jit
def through_a_number(address, like):
    target = address.to(tl.int64).to(tl.pointer_type(tl.float32))
    tl.store(target, tl.load(target) + 1)


@pytest.mark.parametrize("kernel", [through_a_table, through_a_number])
def test_a_kernel_that_is_given_addresses_runs_once(kernel):
    x = torch.zeros(1, device=DEVICE)
    address = torch.tensor([x.data_ptr()], device=DEVICE) if kernel is through_a_table else x.data_ptr()
    remark = sole_remark(lambda: kernel[(1,)](address, randn(1)))
    assert x.item() == 1 and remark.kind == "not-observable" and "pointers" in remark.summary


def test_a_kernel_that_is_given_distances_to_other_tensors_runs_once():
    base, other = torch.zeros(1, device=DEVICE), torch.zeros(1, device=DEVICE)
    distance = torch.tensor([(other.data_ptr() - base.data_ptr()) // 4], device=DEVICE)
    remark = sole_remark(lambda: kernels.scatter[(1,)](torch.ones(1, device=DEVICE), distance, base))
    assert other.item() == 1 and "distances" in remark.summary


@triton.jit
def store(distances, base):
    tl.atomic_add(base + tl.load(distances), 1.0)


@triton.jit
def through_a_helper(distances, base):
    store(distances, base)


def test_a_helper_that_is_called_store_may_read():
    base, other = torch.zeros(1, device=DEVICE), torch.zeros(1, device=DEVICE)
    distance = torch.tensor([(other.data_ptr() - base.data_ptr()) // 4], device=DEVICE)
    assert "distances" in sole_remark(lambda: through_a_helper[(1,)](distance, base)).summary and other.item() == 1


def test_what_an_output_happens_to_hold_is_no_table_of_distances():
    x, out = torch.arange(300, device=DEVICE), torch.full((300,), 2**40, device=DEVICE)
    assert "On copies" in sole_remark(lambda: kernels.added(x, x, out)).summary


@triton.jit
def wait_for(flag):
    while tl.load(flag, volatile=True) == 0:
        pass


@triton.jit
def receiving(flag, x):
    wait_for(flag)
    tl.store(x, 1.0)


@triton.jit
def polling(flag, x):
    seen = tl.atomic_add(flag, 0)
    while seen < 1:
        seen = tl.atomic_add(flag, 0)
    tl.store(x, 1.0)


@pytest.mark.parametrize("kernel", [receiving, polling])
def test_a_kernel_that_may_wait_for_another_is_left_alone(kernel):
    flag = torch.ones(1, dtype=torch.int32, device=DEVICE)
    assert "may wait" in sole_remark(lambda: kernel[(1,)](flag, randn(1))).summary


@triton.jit
def stepping(x, n):
    at = 0
    while at < n:
        tl.store(x + at, tl.load(x + at) * 2)
        at += 1


def test_a_loop_through_a_range_is_no_wait():
    assert "On copies" in sole_remark(lambda: stepping[(1,)](randn(3), 3)).summary


@triton.jit
def printing(x):
    tl.device_print("seen", tl.load(x))


def test_a_kernel_that_prints_runs_once(capfd):
    assert "prints" in sole_remark(lambda: printing[(1,)](randn(1))).summary
    assert not IS_INTERPRETED or capfd.readouterr().out.count("seen") == 1


def test_a_reinterpreted_tensor_is_copied_too():
    x = torch.zeros(100, device=DEVICE)
    assert "On copies" in sole_remark(lambda: kernels.increment[(1,)](triton.reinterpret(x, tl.int32), 100)).summary
    assert x.view(torch.int32).eq(1).all()


@triton.jit
def through_descriptors(source, target):
    at = tl.program_id(0) * 16
    target.store([at, 0], source.load([at, 0]) + target.load([at, 0]))


def test_descriptors_are_copied_like_tensors():
    descriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor
    x, out = randn(40, 16), torch.zeros(40, 16, device=DEVICE)
    source, target = (descriptor.from_tensor(each, [16, 16]) for each in (x, out))
    assert "On copies" in sole_remark(lambda: through_descriptors[(3,)](source, target)).summary
    assert torch.equal(x, out)


@triton.jit
def reduced_without_a_mask(x, out, HOW: tl.constexpr):
    values = tl.load(x + tl.arange(0, 128))
    tl.store(out, tl.sum(values) if HOW == "sum" else tl.max(values) if HOW == "max" else tl.min(values))


@pytest.mark.parametrize("how", ["sum", "max", "min"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("length", [100, 127])
def test_a_reduction_that_reads_beyond_its_tensor(how, dtype, length):
    x, out = with_slack((randn(length) * 1000).to(dtype)), randn(1).to(dtype)
    report = checked(reduced_without_a_mask[(1,)], x, out, how)
    assert [each.kind for each in accusations(report)] == ["uninitialized-read"], str(report)
