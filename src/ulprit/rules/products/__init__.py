"""Matrix and vector products. `ulprit.numerics.sums.contract` gives the bound."""
