"""`ulprit diff`: where two traced runs part, and why."""
