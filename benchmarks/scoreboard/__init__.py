"""How often ulprit is right, beside two fixed tolerances. `python benchmarks/score.py` runs it."""
