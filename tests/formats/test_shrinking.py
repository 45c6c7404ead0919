import pytest

from attempts import Problem
from fuselab.formats.kernelbench import shrinking
from fuselab.formats.kernelbench.executing import run_reference
from fuselab.spec.files import Source

pytestmark = pytest.mark.usefixtures("no_grad")


def shrunk(problem, **fixed):
    source = Source("/model.py", problem.reference)
    sizes = shrinking.shrunk(source, tuple(fixed.items()))
    module = run_reference(source, sizes)
    inputs = module.get_inputs()
    assert sum(x.numel() for x in inputs) <= shrinking.QUICK
    module.Model(*module.get_init_inputs())(*inputs)
    return dict(sizes)


def test_divisors_equal_sizes_and_settings_are_kept_and_norms_keep_enough_values():
    problem = Problem(
        "p = 1024\nq = 8192\nr = 8192\ng = 512\nceiling = 100\nwindow = 16",
        "torch.rand(p, q)",
        "q, r, g, ceiling, window",
        "self.fc = nn.Linear(q, r); self.norm = nn.GroupNorm(g, r); self.ceiling, self.window = ceiling, window",
        "return F.avg_pool1d((self.norm(self.fc(x)) + x).clamp(max=self.ceiling), self.window)",
    )
    sizes = shrunk(problem)
    assert sizes.keys() == set("pqrg") and sizes["q"] == sizes["r"] == 16 * sizes["g"] and sizes["p"] % 32 == 0
    assert shrunk(problem, p=5)["p"] == 5


def test_tuples_lists_and_derived_sizes():
    problem = Problem(
        "n = 256\nshape = (n, 3, 1024, 1023)\nwidths = [512] * 2",
        "torch.rand(shape)",
        "widths",
        "a, b, c = [3] + widths; self.net = nn.Sequential(nn.Conv2d(a, b, 5), nn.Conv2d(b, c, 5))",
        "return self.net(x)",
    )
    sizes = shrunk(problem)
    n, channels, height, width = sizes["shape"]
    assert (
        (n, channels) == (sizes["n"], 3) and height % 2 < width % 2 and width < 1023 and len(set(sizes["widths"])) == 1
    )


@pytest.mark.parametrize(
    ("setup", "forward"),
    [
        ("self.scale = torch.ones(()).item()", "return x * self.scale"),
        ("self.rnn = nn.GRU(c, c)", "return self.rnn(x)"),
    ],
    ids=["needs real values", "recurrent"],
)
def test_models_that_the_meta_device_runs_badly(setup, forward):
    assert shrunk(Problem("a, b, c = 4096, 2048, 512", "torch.rand(a, b, c)", "c", setup, forward)).keys() == set("abc")


def test_a_small_problem_is_left_alone():
    assert shrunk(Problem("n = 64", "torch.rand(n, n)", "", "pass", "return x + 1")) == {}
