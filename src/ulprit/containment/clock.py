"""The real clocks. A program's tests may replace those in `time` with mocks that count their calls."""

from time import monotonic, process_time

__all__ = ["monotonic", "process_time"]
