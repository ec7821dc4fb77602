"""The GPU kit. A supervisor that loads no framework runs each part in a child, and `parts/` has their cases."""
