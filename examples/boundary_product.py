"""A large product on a simulated accelerator that drops one term of 8192 along a boundary row.

Usage: boundary_product.py [float32|float64] [ROWS]
"""

import sys

import faulty_device  # noqa: F401
import torch

dtype = getattr(torch, sys.argv[1]) if len(sys.argv) > 1 else torch.float32
rows = int(sys.argv[2]) if len(sys.argv) > 2 else 256

torch.manual_seed(0)
a = torch.rand(rows, 8192, dtype=dtype).to("sim")
b = torch.rand(8192, rows, dtype=dtype).to("sim")
product = a @ b
