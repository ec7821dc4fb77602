"""One folder for each command, under its name."""
