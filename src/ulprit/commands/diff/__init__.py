"""Traces of runs, and `ulprit diff`: where two runs part, and why."""
