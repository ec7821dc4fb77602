"""How often ulprit is right, beside two fixed tolerances. Run it with `python benchmarks/scoreboard`."""
