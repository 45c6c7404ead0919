"""Measures a planned experiment. `session.Session` is the way in, for every command and for `Judge`."""
