"""From what was asked and what came back to a verdict. No other folder gives one."""
