"""Memory that is read without ever having been written, and what becomes of the results."""
