"""`ulprit run`: starts the program under plain Python and watches it from outside."""
