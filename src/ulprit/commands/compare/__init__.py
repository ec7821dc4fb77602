"""`ulprit compare`: results that were saved to files, by any program."""
