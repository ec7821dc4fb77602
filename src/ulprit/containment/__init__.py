"""What keeps the checker out of the program's way: its signals, stack, warnings, descriptors and standard error."""
