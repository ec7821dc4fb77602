import pytest
import torch
from checking import accusations, checked


def half_filled(dtype=torch.float32):
    buffer = torch.empty(2, 4, dtype=dtype)
    buffer[0] = 1
    return buffer


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_sum_over_a_half_filled_buffer(dtype):
    [finding] = accusations(checked(lambda: half_filled(dtype).sum()))
    assert (finding.kind, finding.op) == ("uninitialized-read", "aten.sum.default")


@pytest.mark.parametrize(
    "carry",
    [
        lambda x: torch.cat([x, x]).T.contiguous(),
        lambda x: x.bfloat16(),
        lambda x: x.half(),
        lambda x: x.half().T.contiguous().float(),
        lambda x: half_filled(torch.float16).double(),
        lambda x: torch.zeros(2, 4).copy_(x),
        lambda x: x.index_fill_(1, torch.tensor([0]), 2.0),
    ],
)
def test_copies_pass_unwritten_memory_on_to_the_op_that_uses_it(carry):
    assert [each.op for each in accusations(checked(lambda: carry(half_filled()).exp()))] == ["aten.exp.default"]


def filled_through_numpy():
    buffer = torch.empty(4)
    buffer.numpy()[:] = 0
    return buffer + 1


@pytest.mark.parametrize(
    "program",
    [
        lambda: half_filled()[0].sum(),
        lambda: half_filled().index_select(0, torch.tensor([0])).sum(),
        lambda: torch.where(torch.tensor([[True], [False]]), half_filled(), 0).sum(),
        lambda: half_filled().index_fill_(0, torch.tensor([1]), 2.0).sum(),
        lambda: torch.addmm(torch.empty(2, 2), torch.ones(2, 2), torch.ones(2, 2), beta=0).sum(),
        lambda: torch.empty(4).normal_().sum(),
        lambda: torch.add(torch.ones(4), 1, out=torch.empty(4)).sum(),
        lambda: torch.ones_like(torch.empty(4)).sum(),
        lambda: repr(torch.empty(4).half()),
        filled_through_numpy,
    ],
)
def test_unwritten_memory_that_does_not_matter(program):
    report = checked(program)
    assert not accusations(report), str(report)


def masked_attention(length, queries=1, size=8, dtype=torch.float32):
    keys, query = torch.empty(16, size, dtype=dtype), torch.randn(queries, size, dtype=dtype) * 8
    keys[:5] = torch.randn(5, size)
    return (query @ keys.T).masked_fill(torch.arange(16) >= length, -torch.inf).softmax(-1)


def overwritten_later():
    result = half_filled().exp()
    result[1] = 0
    return result


@pytest.mark.parametrize(
    "program",
    [
        lambda: masked_attention(5),
        lambda: masked_attention(5, 8, 64),
        lambda: masked_attention(5, 8, 64, torch.float64),
        lambda: masked_attention(5, 8, 128, torch.float16),
        lambda: (half_filled().exp() * torch.tensor([[1], [0]])).sum(),
        lambda: (half_filled(torch.float16).square() * torch.tensor([[1], [0]])).sum(),
        lambda: torch.nn.Linear(4, 3)(half_filled())[:1].sum().backward(),
        lambda: half_filled().exp().T[:, 0],
        lambda: (half_filled() > 0)[0].sum().item(),
        overwritten_later,
    ],
)
def test_what_comes_of_it_is_discarded(program):
    report = checked(program)
    assert not report.findings, str(report)


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (lambda: masked_attention(6), "mm"),
        (lambda: half_filled().exp()[1:], "exp"),
        (lambda: half_filled().add(torch.arange(4)).argmax(-1), "add"),
        (lambda: half_filled().sub(5).relu(), "sub"),
        (lambda: torch.empty(()).add(5).clamp(max=0), "add"),
        (lambda: torch._foreach_neg([torch.ones(1), half_filled()]), "_foreach_neg"),
        (lambda: half_filled().exp().sum().item(), "exp"),
        (lambda: torch.ones_like(half_filled().exp()), "exp"),
    ],
)
def test_the_op_that_first_computed_with_it_is_named_if_it_is_kept(program, op):
    kept = []
    assert [each.op.split(".")[1] for each in accusations(checked(lambda: kept.append(program())))] == [op]


@pytest.mark.parametrize(
    ("look", "verdict"),
    [
        (lambda x: x.isnan().any().item(), "bug"),
        (lambda x: x[0].sum(), "unchecked"),
        (torch.Tensor.to_sparse, "unchecked"),
    ],
)
def test_a_look_at_a_result_that_is_kept_does_not_clear_it(look, verdict):
    kept = []
    report = checked(lambda: [kept.append(half_filled() * 2), look(*kept)])
    assert [each.verdict for each in report.findings if each.op == "aten.mul.Tensor"] == [verdict]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize("norm", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm])
def test_a_norm_of_weights_that_are_yet_to_be_loaded(norm, is_loaded):
    weights = norm(torch.nn.Linear(4, 4, bias=False)).state_dict()

    def program():
        model = norm(torch.nn.utils.skip_init(torch.nn.Linear, 4, 4, bias=False))
        model.load_state_dict(weights if is_loaded else {}, strict=False)
        return model(torch.ones(4)).tolist()

    report = checked(program)
    assert not any(each.verdict == "imprecise" for each in report.findings)
    assert (report.verdict == "bug") != is_loaded


def test_scaling_a_weight_does_not_initialise_it():
    def program():
        model = torch.nn.utils.skip_init(torch.nn.Linear, 4, 4, bias=False)
        return model.apply(lambda module: module.weight.data.mul_(0.5))(torch.ones(4)).tolist()

    assert checked(program).verdict == "bug"


def test_a_buffer_that_was_filled_unseen_loses_its_own_precision():
    def program():
        buffer = torch.empty(4)
        buffer.numpy()[:] = 1e-30
        return buffer.norm()

    assert checked(program).verdict == "imprecise"


def test_what_cannot_be_followed_is_unchecked():
    report = checked(lambda: half_filled().exp().view(torch.int32))
    assert [(each.verdict, each.op) for each in report.findings] == [("unchecked", "aten.exp.default")]


def test_a_pipeline_stage_may_find_its_shapes_on_unwritten_memory():
    utilities = pytest.importorskip("torch.distributed.pipelining._utils")
    if not hasattr(utilities, "_make_tensor_from_meta"):
        pytest.skip("this release finds them on zeros")
    layer, like = torch.nn.Linear(8, 8), utilities._TensorMeta.from_tensor(torch.ones(4, 8))
    report = checked(lambda: layer(utilities._make_tensor_from_meta(like, "cpu")).shape)
    assert not report.findings, str(report)
    assert checked(lambda: layer(torch.empty(4, 8)).shape).verdict == "bug"
