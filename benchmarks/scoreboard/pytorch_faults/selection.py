import torch
from scoreboard.catalogue import real_fault


@real_fault("bug", "histc")
def histc_stops_counting_in_16_bits():
    """It counts in the output's type, so a bin stalls at 256 in bfloat16 and at 2048 in float16."""
    return torch.histc(torch.ones(1024, dtype=torch.bfloat16), bins=1).item(), 1024.0
