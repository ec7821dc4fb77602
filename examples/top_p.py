"""Top-p filtering on a simulated accelerator whose scatter now and then writes into its input."""

import faulty_device  # noqa: F401
import torch


def top_p_mask(logits, p=0.9):
    ranked, order = logits.sort(descending=False)
    mask = ranked.softmax(-1).cumsum(-1) <= 1 - p
    return mask.scatter(1, order, mask)


torch.manual_seed(0)
for _ in range(30):
    top_p_mask(torch.randn(1, 1011).to("sim"))
