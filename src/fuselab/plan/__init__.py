"""Decides which rows an experiment has: workloads x sizes x variants.

A `request` is what the user gave to one of the commands, and selects workloads and variants. The one `planner` then
gives each workload its sizes, and finds the rows that cannot run.
"""
