"""The calls that `ulprit qualify` makes, and the process that makes them on one device."""
