"""fuselab: which GEMM + epilogue kernels are right, which are fast, and why."""
