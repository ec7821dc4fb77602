"""What the search calls, in the order in which it begins: a file for each family."""

from ulprit.pytorch.qualifying.recipes import algebra, elementwise, layers, movement, products, reductions, training
from ulprit.pytorch.qualifying.recipes.recipe import Recipe

_FAMILIES = (products, movement, reductions, layers, elementwise, training, algebra)
RECIPES: dict[str, Recipe] = {each.name: each for family in _FAMILIES for each in family.RECIPES}
