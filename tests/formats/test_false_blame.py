"""Right candidates and unusual references, which must not be blamed."""

import pytest

from attempts import LINEAR, Problem, check

L = LINEAR.candidate
DROPOUT = Problem(
    "width, rate, scale = 12, 0.25, 0.25",
    "torch.rand(9, width)",
    "width, rate, scale",
    "self.fc = nn.Linear(width, width); self.drop = nn.Dropout(rate); self.scale = scale",
    "return F.dropout(self.drop(self.fc(x)) * self.scale, 0.1, self.training).softmax(1)",
)


def statuses(rows):
    return {name: row.verdict.status for name, row in rows.items()}


@pytest.mark.slow
def test_dropout_is_switched_off_in_layers_in_calls_and_in_a_candidates_own_kernel(tmp_path):
    own = "z = self.fc(x) * self.scale; return (z * (torch.rand_like(z) >= self.p) / (1 - self.p)).softmax(1)"
    texts = {
        "same": DROPOUT.candidate(),
        "fixed_rate": DROPOUT.candidate(more="self.drop = nn.Dropout(0.25)"),
        "own_mask": DROPOUT.candidate(own, more="self.p = rate"),
        "no_scale": DROPOUT.candidate("return self.drop(self.fc(x)).softmax(1)"),
    }
    rows = check(tmp_path, DROPOUT, texts, "trace=false")
    assert statuses(rows) == dict.fromkeys(rows, "correct") | {"no_scale": "wrong"}
    assert all("dropout" in " ".join(row.verdict.notes) for row in rows.values())


@pytest.mark.slow
def test_a_candidate_has_the_references_names_and_the_overrides_of_the_sizes_that_it_repeats(tmp_path):
    problem = LINEAR._replace(sizes=f"{LINEAR.sizes}\nshape = (batch_size, hidden_size)")
    viewed = "return torch.tanh(self.fc(x)).view({}) * 3"
    texts = {
        "inherits": "class ModelNew(Model):\n    pass\n",
        "borrows": L(viewed.format("batch_size, -1")),
        "repeats": L(viewed.format("rows, -1"), top="batch_size = 19\nrows = batch_size"),
        "repeats_a_derived_size": L(viewed.format("shape"), top="shape = (19, 24)"),
        "means_another": L("return torch.tanh(self.fc(x)) * batch_size", top="batch_size = 3"),
    }
    rows = check(tmp_path, problem, texts, "batch=5", "trace=false")
    assert statuses(rows) == dict.fromkeys(rows, "correct")


@pytest.mark.slow
def test_a_reference_may_reshape_its_input_in_place(tmp_path):
    problem = LINEAR._replace(forward="return self.fc(x.unsqueeze_(0).transpose_(0, 1)).relu()")
    rows = check(tmp_path, problem, {"same": problem.candidate(), "pure": L("return self.fc(x[:, None]).relu()")})
    assert statuses(rows) == dict.fromkeys(rows, "correct") and all(row.footprint for row in rows.values())
