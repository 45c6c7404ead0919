// Stands in for torch's header, which torch/types.h includes. Only a file that registers operators needs any of it.
