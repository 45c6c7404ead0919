"""The format of SOL-ExecBench and flashinfer-bench: a problem is a definition with a list of workloads, and an
attempt is a solution. All three are JSON, which `schema` describes. Their "workload" is a case's shape.

In the main process, without running anything, `problems`, `solutions` and `suite` find and read the files. Each becomes
a few generated lines in KernelBench's format that hold its data, so a worker reads no JSON. Those lines call `calls`
for the inputs, `models` for the two models, and `building` for a solution's function. `original_test` is their verdict.
"""
