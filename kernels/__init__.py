"""Kernel sources, by back end."""
