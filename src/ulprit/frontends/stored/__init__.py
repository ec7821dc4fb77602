"""A whole program's recording, which `run --shadow` stores and `diff` lifts."""
