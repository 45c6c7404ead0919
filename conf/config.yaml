defaults:
  - _self_
  - experiment: default

workloads: ["*"]  # names or globs; in a bench of definitions smallest, largest, numbers, ranges or uuids
variants: ["*"]  # names or globs; a name listed twice is measured twice

# One size or a list. Each replaces that size in the experiment's shapes.
batch: null
in_features: null
out_features: null
own_sizes: false  # a MODEL.py runs at the sizes in its file, in place of the experiment's shapes

precision: fp32  # bf16 or fp16 casts every model and floating input. A check or a bench also takes the class tf32
device: auto  # auto, cpu, cuda or cuda:N
seed: 0
timeout_s: 60  # one call of a variant
build_timeout_s: 900  # one build, or one call that compiles
out: null  # the sweep folder; null makes a dated one under sweeps/, and an unfinished one is resumed
timed: true  # false gives verdicts alone
trace: true  # profile each row, for its kernels and peak memory; turn it off under Nsight

timing:
  precision: 0.005  # sampling ends once the median's 95% interval is within this share of it,
  budget_s: 0.15  # or a variant has had this much time at this shape
  max_call_s: 0.75  # a manual GEMM that would take longer than this a call is skipped, as is a CPU's slow half type

# Of `fuselab check` and `fuselab bench`.
sizes: {}  # the reference's own top-level sizes, each set by its name: M=128, or M=[128,256]
shrink: false  # makes the other sizes smaller, until the reference is quick on a CPU
mode: train  # train judges both modes and times that one; eval leaves training mode out
mapping: []  # a candidate's tensors and the reference's, where their names do not tell: [w1:fc1.weight]
backward: auto  # true judges and times a training step; auto judges the gradients of a backward pass of a candidate's own
probes: null  # other inputs to try: a list, all or none. null is strides, sizes, large_values and masks in a check
strict: false  # true makes a candidate that fails a probe wrong
problems: null  # of a bench: numbers and ranges, as in [1-20,33]; `all` scores over whole levels. Definitions go by name too

confine: true  # false lets candidates run with your rights, and without limits
allow:  # what a confined candidate gets beside the system, Python, the toolchain and its own files
  read: []  # files and folders
  env: []  # names of environment variables, or globs
limits:  # on a confined candidate, with its compilers
  memory_gib: null  # of the host's memory; null is half of it
  disk_gib: 4

truths_gib: 16  # the truths that are kept on disk for later candidates, the least recently used going first
cache_gib: 20  # builds beyond this are removed, the least recently used first
threshold: 0.1  # the least change that `fuselab compare` calls faster or slower

tracking:
  uri: ${oc.env:MLFLOW_TRACKING_URI,null}  # if it is empty, sqlite:///mlflow.db
  experiment: fuselab
  port: null  # null is 5000 for `fuselab ui`, and for a report's links the port that it last served the store on
