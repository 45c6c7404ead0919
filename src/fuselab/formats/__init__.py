"""Adapters for file formats: files in, workloads and candidates out."""
