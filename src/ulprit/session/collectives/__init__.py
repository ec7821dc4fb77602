"""One rank's part in checking collectives, for every framework: which calls it notes, and how notes meet."""
