"""What to run: the configuration, workloads, shapes and methods. Nothing here imports torch."""
