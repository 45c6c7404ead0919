"""A very slow candidate is spared the calls that test its pairing only where they could show nothing."""

import pytest

from attempts import LINEAR, write
from cases import candidate_in, reference_case
from fuselab.formats.kernelbench import files, pairing_doubts, review
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.tasks.instances import setup_of
from fuselab.verdicts import findings as found

Y = "3 * torch.tanh(self.fc(x))"
TOP = "import numpy as np, types\nCALLS = []"
HIDDEN = {  # where a candidate keeps a value that it drew itself: what its constructor does, and what a call adds
    "a tensor": ("self.own = torch.rand(1)", "self.own"),
    "an array": ("self.own = np.random.rand(1)", "self.own.item()"),
    "a list": ("self.own = torch.rand(1).tolist()", "self.own[0]"),
    "an object": ("self.own = types.SimpleNamespace(w=torch.rand(1))", "self.own.w"),
    "a closure": ("own = np.random.rand(); self.own = lambda: own", "self.own()"),
    "a global": ("global OWN; OWN = torch.rand(1)", "OWN"),
    "what cannot be read": ("self.own = memoryview(np.random.rand(1))", "self.own[0]"),
    "its first call": ("pass", "vars(self).setdefault('own', torch.rand(1))"),
}


@pytest.fixture
def doubts(tmp_path, monkeypatch, no_grad):
    """Gives the kinds of finding on a wrong candidate's pairing, with the number of calls that they took."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def find(text, *, is_very_slow):
        write(tmp_path, LINEAR, {"a": text})
        case = reference_case(files.read_file(tmp_path / "model.py", "Model"))
        candidate = Candidate.of(case, candidate_in(tmp_path / "attempts/a.py"))
        setup = setup_of(case)
        instance = candidate.instance(setup)
        instance()  # as in a trial
        kinds = set(map(type, review.review(candidate, "wrong", is_very_slow=is_very_slow).on_pairing))
        if found.PairingUntried in kinds:
            kinds.add(type(pairing_doubts.by_calls(candidate, instance.pairing, setup, is_very_slow=True)))
        return kinds, len(candidate.imported()[0].CALLS) - 1

    return find


@pytest.mark.parametrize("place", HIDDEN)
@pytest.mark.parametrize("is_very_slow", [False, True])
def test_values_that_it_drew_itself_put_the_pairing_in_doubt(doubts, place, is_very_slow):
    drawing, added = HIDDEN[place]
    text = LINEAR.candidate(f"CALLS.append(1); return {Y} + {added}", more=drawing, top=TOP)
    assert found.OwnRandomValues in doubts(text, is_very_slow=is_very_slow)[0]


def test_a_weight_in_an_array_is_not_called_missing(doubts):
    forward = "CALLS.append(1); return 3 * torch.tanh(x @ torch.from_numpy(self.w))"
    text = LINEAR.candidate(forward, setup="self.w = torch.randn(70, 24).numpy()", top=TOP)
    kinds, _ = doubts(text, is_very_slow=True)
    assert found.OwnRandomValues in kinds and found.LacksTensors not in kinds


def test_one_that_holds_only_what_it_was_given_is_not_called_again(doubts):
    more = "self.twin = self.fc.weight.T.detach().numpy().copy(); self.step = lambda y: y + self.fc.bias"
    text = LINEAR.candidate(f"CALLS.append(1); return self.step({Y})", more=more, top=TOP)
    kinds, calls = doubts(text, is_very_slow=True)
    assert found.PairingUntried in kinds and found.OwnRandomValues not in kinds and calls == 0
