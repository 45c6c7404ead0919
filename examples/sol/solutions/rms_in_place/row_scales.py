import torch


def inverse_rms(x, eps):
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.rsqrt(norms.square() / x.shape[-1] + eps)
