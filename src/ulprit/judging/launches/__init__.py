"""What the memory of a kernel's launch shows, where nothing says which of its pointers it may write."""
