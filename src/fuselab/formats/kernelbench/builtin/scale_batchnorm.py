import torch

from fuselab.models import ScaleBatchNorm

Model = ScaleBatchNorm
batch_size, in_features, out_features = 1024, 8192, 8192


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, in_features)]


def get_init_inputs() -> list[int]:
    return [in_features, out_features]
