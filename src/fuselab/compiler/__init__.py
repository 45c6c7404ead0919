"""Finds the epilogue that follows each matrix product in an ATen graph, writes it as C++, and runs it.

`rewrite` is the way in. It uses `region` for the elementwise steps, `gates` for a product that is cut in two,
`reductions` for the statistics, and `normalising` for what follows those over the batch. It leaves a `program`, which
`source` writes out and `launch` builds and calls. `scopes` and `ties` say which steps must stay out.
"""
