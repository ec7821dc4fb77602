"""Does a program do the same under the check? Generated programs, PyTorch's samples and other people's tests."""
