"""The built-in workloads, as files in KernelBench's format like any user's."""
