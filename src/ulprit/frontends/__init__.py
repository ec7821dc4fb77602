"""One folder for each framework. Each sees its work, translates it, and can run it again."""
