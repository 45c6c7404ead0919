"""Kernels run only in worker processes, so that a crash or a hang is a result. The main process has no torch."""
