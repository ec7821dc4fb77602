from functools import partial

import pytest
import torch
from ported import changed, compared, found, ids, model


def decoded(own, tokens):
    cache = {}
    return torch.cat([own(tokens[:, :4], cache), *(own(each, cache) for each in tokens[:, 4:].split(1, 1))], 1)


def generated(own, tokens):
    for _ in range(8):
        tokens = torch.cat([tokens, own(tokens)[:, -1].argmax(-1, keepdim=True)], 1)
    return tokens


def test_a_cached_decode_is_aligned_with_a_full_pass():
    assert compared(partial(decoded, changed(model())), model(), ids(1, 9)).verdict == "rounding"


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize(("part", "ways"), [("layers.1.attention", {"window": 7}), ("layers.1.second", {"eps": 1e-6})])
def test_a_mistake_in_it_is_found_in_its_module(part, ways, way):
    report = compared(*[partial(decoded, changed(model(), part, **ways)), model()][::way], ids(1, 9))
    assert {each[:2] for each in found(report)} == {("bug", part)}, str(report)


@pytest.mark.parametrize("way", [1, -1])
def test_a_batch_is_aligned_with_one_row(way):
    single = model()
    for candidate, expected in (
        (changed(single), []),
        (changed(single, "layers.2.first", eps=1e-6), ["layers.2.first"]),
    ):
        report = compared(*[candidate, lambda tokens: single(tokens[1:2])][::way], ids(3))
        assert [each[1] for each in found(report)] == expected, str(report)
        assert expected or "for rows 12 to 23 of the" in str(report)


def test_the_first_other_token_is_a_near_tie_or_not():
    reference = model(torch.float32)
    flip = compared(model(), reference, ids(8, 40)).facts["equivalence"]["first_flip"]
    assert flip["is_a_near_tie"] and 0 <= flip["margin"] <= 6 * flip["noise"] < 0.2
    logits = reference(ids(8, 40))[tuple(flip["position"])]
    assert flip["margin"] == pytest.approx((logits[flip["reference"]] - logits[flip["candidate"]]).item(), abs=1e-5)
    wrong = changed(reference, activation=torch.tanh)
    assert not compared(wrong, reference, ids()).facts["equivalence"]["first_flip"]["is_a_near_tie"]


def test_generated_tokens_are_compared_by_their_logits():
    reference = partial(generated, model(torch.float32))
    report = compared(partial(generated, model()), reference, ids(256, 6))
    assert report.verdict == "rounding" and "argmax" in report.answer.headline, str(report)
    wrong = partial(generated, changed(model(torch.float32), "layers.0.first", eps=1e-6))
    assert torch.equal(wrong(ids(1, 3)), reference(ids(1, 3)))
    assert [each[1] for each in found(compared(wrong, reference, ids(1, 3)))] == ["layers.0.first"]
