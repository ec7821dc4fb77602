"""What the search calls, in the order in which it begins: a file for each family."""

from ulprit.commands.qualify.worker.recipes import (
    algebra,
    elementwise,
    layers,
    movement,
    products,
    reductions,
    training,
)
from ulprit.commands.qualify.worker.recipes.recipe import Recipe

_FAMILIES = (products, movement, reductions, layers, elementwise, training, algebra)
RECIPES: dict[str, Recipe] = {each.name: each for family in _FAMILIES for each in family.RECIPES}
