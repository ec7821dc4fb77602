"""What a program on CUDA, MPS or XPU would dispatch, as far as a build for the CPU can tell."""
