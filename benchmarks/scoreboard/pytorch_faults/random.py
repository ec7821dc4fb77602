import torch
from scoreboard.catalogue import real_fault


@real_fault("bug", "randint", "randint_like", "random")
def randint_favours_low_values_of_a_huge_range():
    """In a huge range, low values come up too often: the lowest third of 3·2⁶¹ values 3 times in 8.

    The op takes a 64-bit word modulo the range.
    """
    draws = torch.randint(3 * 2**61, (1_000_000,), generator=torch.Generator().manual_seed(0))
    return round((draws < 2**61).double().mean().item(), 2), 0.33
