import pytest
import torch
from torch.nn import functional as F

from fuselab.diagnosis import operators

# Each takes a [3, 4] matrix and three indices. With it come the last index that fits and the first that does not.
USES = {
    "gather": (lambda x, i: x.gather(1, i[:, None]), 3, 4),
    "scatter_": (lambda x, i: x.scatter_(0, i[:, None], 1.0), 0, -1),
    "index_select": (lambda x, i: x.index_select(-1, i), 3, 4),
    "embedding": (lambda x, i: F.embedding(i, x), 2, 3),
    "index": (lambda x, i: x[:, i], -4, -5),
    "index after a mask": (lambda x, i: x[x[:, 0] < 2, i], 3, 4),
    "index_put_": (lambda x, i: x.index_put_((i,), x.clone()), 2, 3),
    "labels": (F.cross_entropy, 3, 4),
    "an ignored label": (F.cross_entropy, -100, -1),
    "probabilities": (lambda x, i: F.binary_cross_entropy(i.float(), x[:, 0]), 1, 2),
}


@pytest.mark.parametrize("name", USES)
def test_an_argument_out_of_range_never_reaches_its_operator(name, device):
    use, last, beyond = USES[name]
    x, fits, stray = torch.rand(3, 4).to(device), *(torch.tensor([0, 1, n]).to(device) for n in (last, beyond))
    expected = use(x.clone(), fits)
    with operators._Dispatching(lambda operation: operation()):
        assert torch.equal(use(x.clone(), fits), expected)
        with pytest.raises(ValueError, match="out of range"):
            use(x.clone(), stray)
    assert x.sum() > 0  # the device still works
