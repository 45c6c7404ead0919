"""Puts the findings of `analysis` into words: `on_NAME` has the sentences for `analysis.NAME`."""
