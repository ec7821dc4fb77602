"""An allowance for a whole function, from runs of its reference with every step jittered. No framework is imported."""
