"""References that hand integers to NumPy or Python."""

import numpy as np
import pytest
import torch

import ulprit


def offsets(ids):
    counts = torch.zeros(8, dtype=torch.long)
    np.add.at(counts.numpy(), ids.numpy(), 1)
    return counts.cumsum_(0)


def test_a_write_through_numpy_counts_though_an_op_writes_there_later():
    ids = torch.randint(8, (100,))
    ulprit.assert_correct(offsets(ids), offsets, (ids,))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(torch.zeros(8, dtype=torch.long), offsets, (ids,))


def test_listed_integers_that_an_op_writes_later_keep_the_references_steps():
    def first_rows(x, lengths):
        ends = lengths.clone()
        [count] = ends.tolist()
        return x[:count] * ends.add_(1)

    report = ulprit.verify(first_rows, first_rows, (torch.randn(8, 8), torch.tensor([3])), gradients=True, quiet=True)
    assert report.verdict in ("exact", "rounding"), str(report)


def test_a_write_through_numpy_counts_though_the_memory_is_reset():
    def histograms(ids):
        counts, out = torch.zeros(8, dtype=torch.long), torch.zeros(len(ids), 8, dtype=torch.long)
        for at, row in enumerate(ids):
            np.add.at(counts.numpy(), row.numpy(), 1)
            out[at] = counts
            counts.zero_()
        return out

    ids = torch.randint(8, (3, 100))
    ulprit.assert_correct(histograms(ids), histograms, (ids,))


def test_a_write_through_numpy_counts_though_numpy_undoes_it():
    def masked(x, ids):
        mask, out = torch.zeros(8, dtype=torch.bool), torch.zeros_like(x)
        for row, own in enumerate(ids.tolist()):
            mask.numpy()[own] = True
            out[row] = x[row].masked_fill(mask, 0.0)
            mask.numpy()[own] = False
        return out

    x, ids = torch.randn(4, 8), torch.randint(8, (4, 2))
    ulprit.assert_correct(masked(x, ids), masked, (x, ids))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(x, masked, (x, ids))


@pytest.mark.parametrize("applied", [lambda x, mask: x.masked_fill(mask, 0.0), lambda x, mask: x * (mask != 1)])
def test_a_mask_of_numpys_may_be_reused(applied):
    def masked(x, ids):
        mask, out = np.zeros(8, bool), torch.zeros_like(x)
        shared = torch.from_numpy(mask)
        for row, own in enumerate(ids.tolist()):
            mask[own] = True
            out[row] = applied(x[row], shared)
            mask[own] = False
        return out

    x, ids = torch.randn(4, 8), torch.randint(8, (4, 2))
    ulprit.assert_correct(masked(x, ids), masked, (x, ids))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(x, masked, (x, ids))
