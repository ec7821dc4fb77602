"""Matrix and vector products. `ulprit.core.sums.contract` gives the bound."""
