"""One rank of a training step under each kind of parallelism, on gloo: two_processes.py RANK STORE."""

import copy
import sys
import warnings

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fuselab.nn
from profiled import assert_same, launches


def sharded(model, mesh):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


WRAPPERS = {
    "DDP": lambda model, _: nn.parallel.DistributedDataParallel(model),
    "FSDP2": sharded,
    "DTensor": lambda model, mesh: parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}),
}


def step(model, x):
    (y := model(x)).square().sum().backward()
    return [y + 0, *(p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters())]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(24, 8), nn.Linear(24, 8)

    def forward(self, x):
        return self.used(x), self.unused(x)


def unused_head_stays(x):
    """Trains with weight decay on the first output alone, and returns whether the second head is as it was."""
    model = fuselab.nn.accelerate(TwoHeads())
    parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5), model.unused.weight.clone()
    for _ in range(2):
        optimiser.zero_grad()
        parallel(x)[0].square().sum().backward()
        optimiser.step()
    return model.unused.weight.grad is None and torch.equal(model.unused.weight, before)


def main(rank, store):
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    warnings.filterwarnings("error", ".*view tensor")
    for name, wrap in WRAPPERS.items():
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(24, 32), nn.ReLU(inplace=name != "DTensor"), nn.Linear(32, 16))
        x = torch.randn(2, 10, 24)[0 if name == "DTensor" else rank]
        ours = wrap(fuselab.nn.accelerate(copy.deepcopy(plain)), mesh)
        assert_same(step(ours, x), step(wrap(plain, mesh), x))
        print(name, launches(lambda: step(ours, x)))  # noqa: B023
    with fuselab.nn.enable():  # it is below the subclass
        print("DTensor, enabled", launches(lambda: step(plain, x)))
    assert unused_head_stays(x)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
