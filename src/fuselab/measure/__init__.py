"""Measuring: clocks, the stopping rule, ranges and traces. Nothing here prints or stores a result."""
