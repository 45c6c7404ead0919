"""Times callables, and measures a device's ceilings. Nothing here prints or stores a result.

`readings` and `statistics` import no torch, so a process without it can use what was measured.
"""
