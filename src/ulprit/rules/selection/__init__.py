"""Ops that order, search and count. Where several answers are valid, each of them passes."""
