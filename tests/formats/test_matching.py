from hypothesis import given
from hypothesis import strategies as st

from fuselab.judge.matching import Slot, match


def test_tensors_are_matched_by_what_their_names_and_owners_mean():
    vector, matrix = (8,), (8, 5)
    reference = {"gemm.weight": Slot(matrix, "Linear"), "gemm.bias": Slot(vector, "Linear"), "scale": Slot(vector)}
    reference |= {f"bn.{name}": Slot(vector, "BatchNorm1d") for name in ("weight", "bias", "running_var")}
    own = {name: Slot(vector) for name in ("runningVar", "bn_bias", "bias", "gamma", "scaling")} | {"W": Slot((5, 8))}
    pairs = match(own, reference, [])
    assert [pairs[name].own for name in reference] == ["W", "bias", "scaling", "gamma", "bn_bias", "runningVar"]
    assert pairs["gemm.weight"].transposed and not any(pair.guessed for pair in pairs.values())


SLOTS = st.dictionaries(
    st.sampled_from(["w", "b", "fc.weight", "fc.bias", "bn.bias", "beta", "p1", "p2"]),
    st.builds(Slot, st.sampled_from([(4,), (1, 4), (2, 3), (3, 2), (6,), (2, 2)])),
)


@given(SLOTS, SLOTS)
def test_no_tensor_is_matched_twice_and_a_model_matches_itself(own, reference):
    paired = [pair.own for pair in match(own, reference, []).values()]
    assert len(set(paired)) == len(paired)
    assert {name: pair.own for name, pair in match(own, own, []).items()} == {name: name for name in own}
