"""Calls written down as source code, for back ends whose ops cannot be looked at as they run."""
