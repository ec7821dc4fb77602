import torch
from scoreboard.catalogue import real_fault


@real_fault("bug", "histc", reported=174882)
def histc_stops_counting_in_16_bits():
    """A bin's count stalls at 256 in bfloat16 and at 2048 in float16, because the op counts in the output's type."""
    return torch.histc(torch.ones(1024, dtype=torch.bfloat16), bins=1).item(), 1024.0


@real_fault("bug", "unique_dim", reported=95583)
def unique_slices_keep_duplicates_beside_nan():
    """Duplicates remain when the input holds NaN, which breaks the sort that should bring equal slices together."""
    return len(torch.tensor([1.0, torch.nan, 1.0]).unique(dim=0)), 2
