"""A graph of many ops against the spread of its jittered runs."""
