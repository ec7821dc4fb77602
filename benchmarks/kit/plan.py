"""The kit's parts, the most informative first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    name: str
    weight: float  # its claim on the time that is left when its turn comes
    function: str  # "module:function"
    is_needed: bool = False  # the others cannot run unless its first case has found the device


# The weights are chosen: a guess at each part's seconds.
PARTS = [
    Part("device", 25, "kit.parts.commands:device", is_needed=True),
    Part("planted", 25, "kit.parts.planted:cases"),
    Part("bfloat16", 45, "kit.parts.models:bfloat16"),
    Part("attention", 40, "kit.parts.attention:cases"),
    Part("autocast", 55, "kit.parts.models:autocast"),
    Part("tf32", 40, "kit.parts.models:tf32"),
    Part("tests", 30, "kit.parts.marked_tests:cases"),
    Part("float8", 15, "kit.parts.float8:cases"),
    Part("optimizers", 20, "kit.parts.optimizers:cases"),
    Part("compile", 65, "kit.parts.compiled:cases"),
    Part("overhead", 35, "kit.parts.overhead:cases"),
    Part("float32", 30, "kit.parts.models:float32"),
    Part("float16", 30, "kit.parts.models:float16"),
    Part("qualify", 35, "kit.parts.commands:qualify"),
    Part("jax", 20, "kit.parts.jitted:cases"),
]
