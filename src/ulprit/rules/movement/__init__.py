"""Ops that copy, create, rearrange, gather and scatter elements. Whatever is only moved must be exact."""
