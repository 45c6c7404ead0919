"""KernelBench's format: a reference is a file with `Model`, `get_inputs` and `get_init_inputs`, and a candidate one
with `ModelNew`.

In the main process, without running anything, `files` and `runs` find and read the files, and `workloads` declares
them. In a worker, `loading` makes a subject for the judge, `candidate` a contender, and `review` adds the findings that
only this format can have. `original_test` is KernelBench's own verdict.
"""
