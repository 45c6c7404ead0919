"""Traced epilogues: finding one after a matrix product in an ATen graph, writing it as C++, and running it.

`rewrite` is the way in. It uses `region` for the elementwise steps and `reductions` for the statistics, and leaves a
`program`, which `source` writes out and `launch` builds and calls. `scopes` and `ties` say which steps must stay out.
"""
