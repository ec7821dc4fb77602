"""Undoes what merely having a dispatch mode changes in PyTorch. Like `hooks.py`, this rests on private interfaces."""
