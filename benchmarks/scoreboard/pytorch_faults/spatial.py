import torch
import torch.nn.functional as F
from scoreboard.catalogue import real_fault


@real_fault("bug", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
def antialiased_resize_to_one_column():
    """Resized to a width of 1, every row of the result repeats the first. The transposed image comes out right."""
    image = torch.arange(8.0).view(1, 1, 4, 2)
    column = F.interpolate(image, (2, 1), mode="bilinear", antialias=True)
    row = F.interpolate(image.mT.contiguous(), (1, 2), mode="bilinear", antialias=True)
    return column.flatten().tolist(), row.flatten().tolist()


@real_fault("imprecise", "_adaptive_avg_pool3d", reported=140696)
def adaptive_average_of_a_volume_stalls():
    """The average of a large window is too small in 16 bits, because its sum is kept in the input's type.

    In bfloat16 a sum of ones stops growing at 256.
    """
    return F.adaptive_avg_pool3d(torch.ones(1, 1, 16, 8, 8, dtype=torch.bfloat16), (1, 1, 2))[0, 0, 0, 0, 0].item(), 1.0


@real_fault("imprecise", "grid_sampler_2d", "grid_sampler_3d", "grid_sampler_2d_backward", "grid_sampler_3d_backward")
def sampling_positions_in_16_bits():
    """On a wide 16-bit image the wrong pixel is read, because positions are computed in the input's type."""
    image = (torch.arange(1024) % 2).bfloat16().view(1, 1, 1, 1024)
    grid = torch.tensor([[[[3 / 1024, 0]]]], dtype=torch.bfloat16)  # the centre of pixel 513
    return F.grid_sample(image, grid, align_corners=False).item(), 1.0


@real_fault("imprecise", "replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def gradient_of_wide_replication_stalls():
    """With wide padding, an edge's gradient stops growing. Its copies' gradients are added one by one in 16 bits."""
    x = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    F.pad(x, (0, 511), "replicate").sum().backward()
    return x.grad.item(), 512.0


@real_fault("bug", "grid_sampler_2d")
def sampling_a_large_16_bit_image():
    """Samples of a large float16 or bfloat16 image are arbitrary, and vary from run to run. Found by `qualify`."""
    image = torch.ones(1, 1, 258, 258, dtype=torch.float16)
    grid = torch.linspace(-0.9, 0.9, 8).half().view(1, 1, 4, 2)
    return F.grid_sample(image, grid, align_corners=True).flatten().tolist(), [1.0] * 4
