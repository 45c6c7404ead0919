"""What a sandbox sends is read as the type that was asked for, or not at all."""

import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fuselab.formats.kernelbench.review import Review
from fuselab.pytorch import window
from fuselab.runtime.sandbox import answers
from fuselab.runtime.serving import Done, Raised
from fuselab.spec.files import Source
from fuselab.tasks.rigs import Pace, Packed
from fuselab.verdicts import Result, endings, findings, symptoms

OUTPUT = Result("output", "output")
PACKED = Packed(dtypes=((OUTPUT, "torch.float32"),), incomparable=None, changed=symptoms.NotDense(OUTPUT), missing=())


@pytest.mark.parametrize(
    ("answer", "returns"),
    [
        (Done((PACKED, Pace(3, 0.5))), tuple[Packed, Pace]),
        (Done(Review(on_pairing=(findings.OwnRandomValues(), findings.Renamed({"a": "b"})))), Review),
        (Done(b"\0\xff"), bytes),
        (Done(None), None),
        (Raised("KeyError", "", in_harness=False, source=Source("a.py", "é")), bool),
        (endings.SetUpFailed("KeyError", "import", detail="a line"), bool),
    ],
)
def test_an_answer_comes_back_with_its_types(answer, returns):
    back = answers.decode(answers.encode(answer), returns)
    assert answers.encode(back) == answers.encode(answer) and type(back) is type(answer)
    assert type(getattr(back, "result", None)) is type(getattr(answer, "result", None))


@pytest.mark.parametrize(
    "message",
    [
        pickle.dumps(Done(Pace())),
        b'[{"class": "Compared", "checks": []}]',
        b'[{"class": "Pace", "calls": "many"}]',
        b'[{"class": "Pace", "fastest_s": NaN}]',
        b'[{"class": "Pace", "fastest_s": 1e999}]',
        b'[{"class": "Pace", "calls": 1' + b"0" * 400 + b"}]",
        b'{"class": "MachineFailed", "what": "the disk"}',
        b'{"class": "Pace"}',
        b"[" * 10**5,
        b"[]",
    ],
    ids=range(10),
)
def test_anything_else_is_garbled(message):
    assert answers.decode(message, Pace) == endings.Garbled()


def test_a_class_that_has_no_wording_of_its_own_is_garbled():
    fields = {"class": "Packed", "dtypes": [], "incomparable": {"class": "Violation"}, "changed": None, "missing": []}
    assert answers.decode(json.dumps([fields]).encode(), Packed) == endings.Garbled()


NAMES = st.sampled_from(["class", "dtypes", "changed", "result", "Packed", "NotDense", "Raised", "bytes", "base64"])
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | NAMES, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner)
)


@given(VALUES)
def test_no_json_makes_the_reader_raise(value):
    assert isinstance(answers.decode(json.dumps(value).encode(), Packed), Done | Raised | endings.Ending)


@pytest.mark.parametrize(("wide", "pages"), [(False, 2), (True, 1)])
def test_tensors_of_any_type_and_layout_pass_through_the_window_page_by_page(device, wide, pages):
    device = torch.device(device)
    reader, descriptor = window.Window.create(device, wide=wide)
    writer = window.Window.open(descriptor, device, wide=wide)
    with torch.device(device):
        large = torch.rand(window.BYTES[device.type] // 3).view(-1, 1)[1:]
        sent = [torch.rand(3) > 0.5, large, torch.tensor(2), torch.rand(0, 4), torch.rand(5, 7).bfloat16().T]
        sent += [torch.rand(4, dtype=torch.complex64).conj(), torch.rand(1).expand(6), torch.rand(8)[::8]]
        received = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in sent]
    outgoing, incoming = ([window.as_bytes(tensor) for tensor in tensors] for tensors in (sent, received))
    assert writer.pages_for(outgoing) == pages and reader.memory.device == device
    for page in range(pages):
        writer.fill(outgoing, page)
        reader.empty_into(incoming, page)
    assert all(map(torch.equal, sent, received))
