"""Decides whether a callable computes what a reference does. docs/method.md gives the reasoning.

A `subject.Subject` makes the reference and its inputs, and a `policy.Policy` says how hard to look. `float64` computes
the truth of each trial, and `judging.judge` holds a `contender.Contender` against those truths and returns findings.
All of it runs in the caller's process. `policy` and `truth` import no torch, so a process without it can pass them on.
"""
