"""Collectives: which pieces a call gives and gets, and when its result can be read."""
