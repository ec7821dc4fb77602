"""Each part takes a `Bench`, and gives its cases by name. A case is a function that returns what it found."""
