"""`ulprit qualify` from outside its workers: supervising them, and what their results add up to."""
