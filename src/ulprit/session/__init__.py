"""One check, for all frontends: what gets judged, at what cost, and where the outcome goes."""
