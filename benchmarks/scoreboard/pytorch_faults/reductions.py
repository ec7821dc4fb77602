import torch
from scoreboard.catalogue import real_fault


@real_fault("imprecise", "_euclidean_dist", "_cdist_forward", reported=42479)
def distance_of_close_points_cancels():
    """Distances between close points lose their digits.

    By default, more than 25 points are compared through |a|² − 2a·b + |b|², which cancels.
    """
    points = 1000 + torch.arange(32.0).view(32, 1) / 8
    return torch.cdist(points, points)[0, 1].item(), 0.125


@real_fault("imprecise", "linalg_vector_norm", reported=193006)
def norm_does_not_scale_its_terms():
    """A norm that is far inside the range comes out infinite, because the squares overflow."""
    return torch.linalg.vector_norm(torch.tensor([3.0, 4.0]) * 2.0**70).item(), 5 * 2.0**70


@real_fault("imprecise", "var_mean", "std_mean", reported=139035)
def running_mean_turns_infinity_into_nan():
    """The mean that comes with a variance is NaN where `torch.mean` gives infinity."""
    return torch.var_mean(torch.tensor([1.0, torch.inf, 2.0]))[1].item(), torch.inf
