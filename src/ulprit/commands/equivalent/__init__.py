"""`ulprit.equivalent`: whether a port computes the same function as its reference."""
