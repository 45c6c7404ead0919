"""Spreads an experiment over jobs, here or on a Slurm cluster. All write into one folder."""
