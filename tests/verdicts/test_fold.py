"""Which finding prevails, and that every finding has words."""

import inspect
from dataclasses import fields, is_dataclass

import pytest

from fuselab.verdicts import Check, RelativeError, endings, fold, remarks, symptoms, wording
from fuselab.verdicts import findings as found

CHECK = Check(
    trial="timed",
    tensor="output",
    error=RelativeError(1, 1),
    limit=RelativeError(0.1, 0.1),
    max_abs_error=1,
    non_finite=0,
)
WRONG = found.FailedTrial("timed", symptoms.Inaccuracy(CHECK))
EVERYWHERE = found.Location("is small, but everywhere", False, (1, 1), ((0.0,),))
STRAY = found.StrayWrite(shape=(3,), bytes=4, perhaps_further=False)
DOUBT = found.GuessedPairs(("w:fc.weight",))
MEETS = found.MeetsLowerClass("bf16")


def searched(*kinds, confusable=()):
    mistakes = tuple(found.Mistake(kind, f"a mistake of {kind} is made", confusable) for kind in kinds)
    return found.Searched(check=CHECK, location=EVERYWHERE, mistakes=mistakes)


@pytest.mark.parametrize(
    ("findings", "status", "kind", "meets", "start"),
    [
        ([found.DropoutOff()], "correct", "", None, ""),
        ([WRONG], "wrong", "unknown", None, "On the timed input"),
        ([WRONG, searched()], "wrong", "unknown", None, "The cause is unknown"),
        ([WRONG, MEETS, searched("precision")], "wrong", "precision", "bf16", "The cause is that"),
        ([WRONG, MEETS, searched("mask", "precision")], "wrong", "mask+precision", None, "The cause is that"),
        ([WRONG, STRAY, searched()], "wrong", "out_of_bounds", None, "It writes out of bounds"),
        ([WRONG, STRAY, searched("mask")], "wrong", "out_of_bounds+mask", None, "It writes out of bounds"),
        (
            [WRONG, found.FailedTrial("offset", symptoms.ChangedInput())],
            "wrong",
            "modifies_input",
            None,
            "On the offset",
        ),
        ([WRONG, DOUBT, searched()], "unjudged", "mapping", None, "Its tensors match"),
        ([WRONG, DOUBT, searched("constant")], "unjudged", "mapping", None, "Its tensors match"),
        ([WRONG, DOUBT, searched("mask")], "wrong", "mask", None, "The cause is that"),
        ([WRONG, found.Renamed({"a": "w"}), searched("layout", confusable=("a",))], "unjudged", "mapping", None, "Its"),
        (
            [WRONG, STRAY, endings.TimedOut("call", 5)],
            "timeout",
            "timeout",
            None,
            "A call took longer than timeout_s=5.",
        ),
        ([endings.NoTruth(endings.MachineFailed("no"))], "unjudged", "machine", None, "The float64 truth"),
    ],
)
def test_the_strongest_finding_decides(findings, status, kind, meets, start):
    verdict = fold.verdict_of(findings)
    assert (verdict.status, verdict.kind, verdict.meets) == (status, kind, meets) and verdict.cause.startswith(start)
    assert verdict.machine_fault == (kind == "machine")


def test_names_from_a_users_code_cannot_act_on_a_terminal():
    verdict = fold.verdict_of([found.FailedTrial("timed", symptoms.ChangedParameter("\x1b[2Jw\x07"))])
    assert verdict.cause == "On the timed input it changed w."


EXAMPLES = {
    **dict.fromkeys(("because", "ending"), endings.Killed()),
    **dict.fromkeys(("symptom", "violation"), symptoms.ChangedInput()),
    **dict.fromkeys(("entries", "names", "shape", "inside", "gathered", "left"), ("a",)),
    **dict.fromkeys(
        ("share", "bytes", "limit_s", "spread", "factor", "median_ms", "floor_ms", "now_ms", "earlier_ms"), 2
    ),
    **{"result": CHECK.result, "failed": WRONG, "layouts": (found.Layout((2,), (3,)),), "reason": "It is so."},
    **{"given": "new", "step": "import", "activity": "call", "sign": endings.Crashed("no CUDA")},
    **{"wanted": "a file", "resource": "disk", "limit": 4, "call_s": 20},
}
WORDS = {
    endings.Ending: wording.of_ending,
    found.Fault: wording.of_fault,
    found.PairingDoubt: wording.of_pairing_doubt,
    found.Note: lambda note: wording.of_note(note)[0],
    remarks.Remark: wording.of_remark,
    remarks.Disturbance: wording.of_disturbance,
}
BASES = {*WORDS, endings.Error, endings.UselessReference, remarks.Doubt}
KINDS = [
    kind
    for module in (endings, found, remarks)
    for _, kind in inspect.getmembers(module, inspect.isclass)
    if issubclass(kind, tuple(WORDS)) and kind not in BASES
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_kind_of_finding_has_a_sentence(kind):
    given = {field.name: EXAMPLES.get(field.name, "x") for field in fields(kind)} if is_dataclass(kind) else {}
    (words,) = (words for base, words in WORDS.items() if issubclass(kind, base))
    assert words(kind(**given)).endswith(".")
