"""One module for each command. Its `main(arguments)` runs the command's stages in order, and returns the exit status.

`stages` has those that the measuring commands share, and `judge` is the same as `check` for a program.
"""
