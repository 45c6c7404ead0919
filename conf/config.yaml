defaults:
  - _self_
  - experiment: default

workloads: ["*"]  # names or globs
variants: ["*"]  # names or globs; a name listed twice is measured twice

# One size or a list. Each replaces that size in the experiment's shapes.
batch: null
in_features: null
out_features: null

device: auto  # auto, cpu, cuda or cuda:N
seed: 0
timeout_s: 60  # one call of a variant
build_timeout_s: 900  # one build, or one call that compiles
out: null  # the sweep folder; null makes a dated one under sweeps/
trace: true  # profile each row, for its kernels and peak memory; turn it off under Nsight

timing:
  precision: 0.005  # sampling ends once the median's 95% interval is within this share of it,
  budget_s: 0.15  # or a variant has had this much time at this shape
  max_call_s: 0.75  # a manual GEMM that would take longer than this a call is skipped

tracking:
  uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///mlflow.db}
  experiment: fuselab
  port: 5000  # of `fuselab ui`
