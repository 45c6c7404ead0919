import json

import pytest

from fuselab import cli
from fuselab.analysis.regressions import compare
from fuselab.formats.kernelbench.workloads import BUILT_IN
from fuselab.report import terminal
from fuselab.spec.shapes import Shape
from fuselab.store.records import Timing
from made_up import GPU, disturbed, on_a_cpu, row, saved, sweep, with_manifest


def outcome(old, new, threshold=0.1):
    (change,) = (c for c in compare(sweep(*old), sweep(*new), threshold).rows if not c.key.endswith("/eager"))
    return change.outcome, change.regression


BEFORE = row("eager", 2), row("fused", 1)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ((row("eager", 2), row("fused", 1.05)), ("same", False)),
        ((row("eager", 2), row("fused", 1.3)), ("slower", True)),
        ((row("eager", 2), row("fused", 0.8)), ("faster", False)),
        ((row("eager", 4), row("fused", 2)), ("same", False)),
        ((row("eager", 1), row("fused", 1)), ("slower", True)),
        ((row("eager", 2), row("fused", 1.3, noise=0.3)), ("unclear", False)),
        ((row("eager", 2, noise=0.3), row("fused", 1.3)), ("unclear", False)),
        ((row("fused", 9),), ("unclear", False)),
        ((row("eager", 2), row("fused", status="wrong")), ("verdict", True)),
        ((row("eager", 2), row("fused", status="skipped")), ("verdict", False)),
        ((row("eager", 2),), ("gone", False)),
    ],
    ids=[
        "within the threshold", "30% slower", "faster", "a slower machine", "eager gained", "noise", "noise in eager",
        "no eager", "now wrong", "now skipped", "missing",
    ],
)  # fmt: skip
def test_each_row_gets_its_outcome(after, expected):
    assert outcome(BEFORE, after) == expected


def test_a_machine_whose_speed_drifts_within_a_run_does_not_hide_a_slowdown():
    def drifting(share):
        eager = [1 + turn / 10 for turn in range(20)]
        timing = Timing(samples_ms=[share * ms for ms in eager], baseline_ms=eager)
        return [row("fused", 1).model_copy(update={"timing": timing})]

    assert [outcome(drifting(0.5), drifting(share))[0] for share in (0.5, 0.65)] == ["same", "slower"]


@pytest.mark.parametrize("shapes", [1, 5])
@pytest.mark.parametrize(("eager", "fused", "expected"), [(1, 1, "unclear"), (1, 0.8, "unclear"), (2, 1.3, "slower")])
def test_on_one_cpu_a_jump_in_eager_alone_is_unclear(shapes, eager, fused, expected):
    def run(**times):
        return on_a_cpu(
            *(row(name, ms, shape=Shape.of_gemm(2 + n, 8, 8)) for name, ms in times.items() for n in range(shapes))
        )

    found = compare(run(eager=2, fused=1), run(eager=eager, fused=fused), 0.1)
    assert {change.outcome for change in (*found.rows, *found.groups)} == {"baseline", expected}
    assert len(found.undecided) == (shapes if expected == "unclear" else 0)


STEADY, UNSTEADY = [2] * 10, [1, 1.9, 1.2, 1, 1.5, 1.1, 1, 1.6, 1.3, 1]


@pytest.mark.parametrize(
    ("machine", "fused", "slower"),
    [
        (STEADY, [1] * 9 + [1.3], {9}),
        (UNSTEADY, [1] * 9 + [1.3], set()),
        (UNSTEADY, [1] * 9 + [2.5], {9}),
        (UNSTEADY, [1.3, 0.9, 1, 1.15, 0.8, 1, 1.2, 1, 0.95, 1], set()),
        (UNSTEADY, [1.3] * 9 + [1], set(range(9))),
        (UNSTEADY, [1] * 5 + [1.3] * 5, set(range(5, 10))),
    ],
    ids=["one row", "one row in noise", "one row past the noise", "scatter", "a kernel", "one workload's kernel"],
)
def test_an_unsteady_cpu_needs_more_of_one_row_than_of_many(machine, fused, slower):
    places = [{"workload": name, "shape": Shape.of_gemm(batch, 8, 8)} for name in BUILT_IN for batch in range(2, 7)]

    def run(speeds, shares):
        eager = [row("eager", speed, **place) for speed, place in zip(speeds, places, strict=True)]
        return eager, [row("fused", a * b, **place) for a, b, place in zip(speeds, shares, places, strict=True)]

    old, new = run([1] * 10, [1] * 10), run(machine, fused)
    found = compare(on_a_cpu(*old[0], *old[1]), on_a_cpu(*new[0], *new[1]), 0.1)
    assert {change.key for change in found.rows if change.regression} == {new[1][place].key for place in slower}
    assert [group.key for group in found.groups] == [f"{name}/*/fused" for name in ("*", *BUILT_IN)]
    assert ("noisy" in terminal.of_comparison(found, [], 0.1)) == (machine != STEADY)


def test_the_threshold_decides_what_counts():
    assert outcome(BEFORE, (row("eager", 2), row("fused", 1.05)), 0.02) == ("slower", True)


def test_a_mended_kernel_is_no_regression_but_a_fault_that_is_no_longer_caught_is():
    assert outcome([row("fused", status="wrong")], [row("fused", 1)]) == ("verdict", False)
    assert outcome([row("faulty_no_scale", status="wrong")], [row("faulty_no_scale")]) == ("verdict", True)


def test_the_command_lists_changes_and_the_environment_and_gates(tmp_path, capsys):
    def folder(place, *rows, **machine):
        return str(saved(with_manifest(sweep(*rows), machine=GPU.model_copy(update=machine)), tmp_path / place).path)

    old, new = folder("old", *BEFORE), folder("new", row("eager", 2), row("fused", 1.3), name="Another GPU")
    assert cli.main(["compare", old, new]) == 1
    said = capsys.readouterr().out
    assert "slower    1.30x" in said and "device was Test GPU and is Another GPU" in said
    assert cli.main(["compare", old, new, "threshold=0.5"]) == cli.main(["compare", new, old]) == 0
    assert cli.main(["compare", old, folder("other", row("tuned", 1))]) == 2
    assert "no row in common" in capsys.readouterr().err


def compared(tmp_path, old, new, *more):
    folders = saved(old, tmp_path / "old"), saved(new, tmp_path / "new")
    return cli.main(["compare", *(str(folder.path) for folder in folders), *more])


EAGER = row("eager", 2)
GATE = {
    "within the threshold": (sweep(EAGER, row("fused", 1.05)), 0, "No regression."),
    "the same or faster": (sweep(EAGER, row("fused", 0.9, noise=0.1)), 0, "No regression."),
    "left out on purpose": (sweep(EAGER), 0, "No regression in the rows that both folders have."),
    "a wide interval": (sweep(EAGER, row("fused", 1.3, noise=0.3)), 3, "timing.budget_s"),
    "a wide interval about 1": (sweep(EAGER, row("fused", 1, noise=0.3)), 3, "timing.budget_s"),
    "disturbed": (sweep(EAGER, disturbed(row("fused", 9))), 3, "when the machine is idle"),
    "no eager": (sweep(row("fused", 9)), 3, "eager among the variants"),
    "not timed": (sweep(row("eager"), row("fused")), 3, "timed=true"),
    "skipped": (sweep(EAGER, row("fused", status="skipped", cause="Too slow.")), 3, "Remove the cause"),
    "a fault of the machine": (sweep(EAGER, row("fused", status="crashed", machine_fault=True)), 3, "Remove the cause"),
    "interrupted": (with_manifest(sweep(EAGER), planned_rows=2), 3, "NEW is unfinished"),
    "slower": (sweep(EAGER, row("fused", 1.3)), 1, "Regressions: 1"),
}


@pytest.mark.parametrize(("new", "status", "said"), GATE.values(), ids=GATE)
def test_the_gate_passes_only_where_no_regression_is_possible(tmp_path, capsys, new, status, said):
    assert compared(tmp_path, sweep(*BEFORE), new, "--json") == status
    printed = capsys.readouterr()
    undecided = [line["variant"] for line in json.loads(printed.out)["rows"] if line["undecided"]]
    assert undecided == (["fused"] if status == 3 else [])
    assert said in printed.err
    assert ("Could not tell" in printed.err) == (status == 3)


def test_a_pass_without_times_says_so(tmp_path, capsys):
    untimed = sweep(row("eager"), row("fused"))
    assert compared(tmp_path, untimed, untimed) == 0
    assert capsys.readouterr().out.endswith("No regression. Only verdicts were compared.\n")


def test_a_regression_prevails_over_a_row_that_is_undecided(tmp_path):
    old = sweep(*BEFORE, row("tuned", 1))
    assert compared(tmp_path, old, sweep(EAGER, row("fused", 1.3), row("tuned", 1, noise=0.3))) == 1


def test_a_copy_of_a_folder_passes_however_noisy_its_timings(tmp_path):
    noisy = sweep(EAGER, row("fused", 1, noise=0.3), disturbed(row("tuned", 1)))
    assert compared(tmp_path, noisy, noisy) == 0


def test_a_variant_that_is_faster_on_the_whole_does_not_clear_a_row_that_may_be_slower():
    def run(*fused):
        shapes = [Shape.of_gemm(batch, 8, 8) for batch in range(2, 2 + len(fused))]
        eager = [row("eager", 2, shape=shape) for shape in shapes]
        own = [row("fused", ms, noise=noise, shape=shape) for (ms, noise), shape in zip(fused, shapes, strict=True)]
        return sweep(*eager, *own)

    new = run(*[(0.3, 0.001)] * 4, (0.85, 0.5))
    found = compare(run(*[(1, 0.001)] * 5), new, 0.1)
    assert [group.outcome for group in found.groups] == ["faster"]
    assert [(change.key, change.outcome) for change in found.undecided] == [(new.rows[-1].key, "unclear")]
