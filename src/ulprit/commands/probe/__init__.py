"""`ulprit probe`: how a device does arithmetic, from its results alone."""
