# @package _global_
# What is fusion worth as the product gets deeper? Only in_features varies. A GPU autotunes at each depth.
shapes:
  cpu: [256x16x1024, 256x64x1024, 256x256x1024, 256x1024x1024]
  cuda: &on_a_gpu
    - 8192x256x4096
    - 8192x512x4096
    - 8192x768x4096
    - 8192x1024x4096
    - 8192x2048x4096
    - 8192x4096x4096
    - 8192x8192x4096
autotune_shapes: *on_a_gpu
sustained_shapes: *on_a_gpu
timing:
  budget_s: 0.5
