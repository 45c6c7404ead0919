"""The order in which candidates are built, and in which workloads go to the device."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from attempts import LINEAR
from cases import built_in_case, candidate_in
from commands import eventually
from fuselab.judge.truth import Truths
from fuselab.plan.cases import CasePlan
from fuselab.plan.memory import BYTES_OF_TRUTHS
from fuselab.run.builder import Builder
from fuselab.run.dispatch import Dispatcher
from fuselab.run.progress import Progress
from fuselab.run.truths import CaseTruths, TruthStore
from fuselab.runtime.process import Failure
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts.endings import CompilerRefused, MachineFailed
from fuselab.verdicts.findings import TrialWithoutTruth

KEPT = 100  # elements
MACHINE = SimpleNamespace(cores=1, host_free_bytes=2**40, free_bytes=2**40)


def case_of(name, elements):
    case = built_in_case(device="cuda:0")
    return replace(case, workload=replace(case.workload, name=name), shape=replace(case.shape, elements=elements))


@pytest.fixture
def plan(tmp_path):
    def with_one_attempt(name, elements, extensions=1):
        (tmp_path / f"{name}.py").write_text(LINEAR.candidate(top="load_inline()\n" * extensions))
        return CasePlan(case_of(name, elements), (VARIANTS["eager"], candidate_in(tmp_path / f"{name}.py")))

    return with_one_attempt


def dispatcher_of(start, measure):
    return Dispatcher(
        builder=SimpleNamespace(start=start),
        measure=measure,
        progress=Progress(),
        lanes=8,
        ahead=99,
        kept_bytes=KEPT * BYTES_OF_TRUTHS,
        has_truths=lambda case: case.workload.name != "evicted",
        holds_a_large_one=True,
    )


def test_long_builds_come_first_and_then_those_of_large_cases(plan, monkeypatch):
    built = []
    monkeypatch.setattr(Builder, "_candidate", lambda _, case, variant: built.append(variant.name))
    plans = [plan("small", 1), plan("large", 9), plan("long", 1, extensions=2), plan("inside", 1)]
    plans[-1] = replace(plans[-1], case=replace(plans[-1].case, largest_step=99))
    monkeypatch.setattr(Builder, "_library", lambda *_: None)
    monkeypatch.setattr(Builder, "_count_extension", lambda *_: None)
    builds = Builder(None, MACHINE).start([[one] for one in plans], has_company=True)
    assert [list(own) for own in builds] == [["small"], ["large"], ["long"], ["inside"]]
    builds[0]["small"].result(10)
    assert built == ["long", "inside", "large", "small"]


@pytest.mark.parametrize("refusals", [0, 1, 2])
def test_only_a_build_with_the_whole_header_can_be_refused_for_good(plan, refusals):
    planned = plan("attempt", 1)
    tasks = []

    def call_in_sandbox(occupant, returns, task):
        tasks.append(task.func.name.partition(":")[2])
        if len(tasks) <= refusals:
            raise Failure(CompilerRefused(f"error {len(tasks)}"))

    builder = Builder(SimpleNamespace(call_in_sandbox=call_in_sandbox), MACHINE)
    ending = builder._candidate(planned.case, planned.variants[1])
    assert tasks == (["build_quickly", "build"] if refusals else ["build_quickly"])
    assert ending == (CompilerRefused("error 2") if refusals == 2 else None)


def test_what_is_built_goes_side_by_side_and_only_one_large_workload_holds_its_truths(plan):
    plans = [plan("kept", 1), plan("evicted", 1), plan("large", 2 * KEPT), plan("largest", 3 * KEPT)]
    plans[1] = replace(plans[1], variants=(*plans[1].variants, plan("late", 1).variants[1]))
    builds = {name: Future() for name in ("kept", "evicted", "late", "large", "largest")}
    parts, together = [], threading.Barrier(3, timeout=10)

    def start(workloads, **_):
        return [{one.name: builds[one.name] for one in own[0].variants[1:]} for own in workloads]

    def measure(part):
        (planned,) = part.plans
        names = [variant.name for variant in planned.variants]
        parts.append((planned.case.workload.name, *names, part.holds_truths))
        if names == ["eager"]:
            together.wait()
        return [True]

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(dispatcher_of(start, measure).run, plans, lambda: None)
        for count, ending in ((3, ("large", "evicted", "kept")), (4, ("late",)), (5, ("largest",))):
            eventually(lambda count=count: len(parts) >= count or running.done(), 10)
            for name in ending:
                builds[name].set_result(None)
        running.result(10)
    assert sorted(parts[:3]) == [("evicted", "eager", False), ("kept", "eager", False), ("largest", "eager", True)]
    assert parts[3:] == [
        ("kept", "kept", False),
        ("evicted", "evicted", "late", False),
        ("largest", "largest", False),
        ("large", "eager", "large", False),
    ]


def test_a_part_that_waits_holds_up_no_later_part_of_its_workload(plan):
    planned = plan("early", 1)
    planned = replace(planned, variants=(*planned.variants, plan("late", 1).variants[1]))
    builds, together = {"early": Future(), "late": Future()}, threading.Barrier(2, timeout=10)
    parts = []

    def measure(part):
        (variant,) = part.plans[0].variants
        parts.append(variant.name)
        if variant.name != "late":
            builds["early" if variant.name == "eager" else "late"].set_result(None)
        if variant.name != "eager":
            together.wait()
        return [True]

    dispatcher_of(lambda *_, **__: [dict(builds)], measure).run([planned], lambda: None)
    assert parts == ["eager", "early", "late"]


def test_truths_that_are_held_apart_push_no_others_out_and_go_after_their_last_use(tmp_path):
    store, small, large = TruthStore(tmp_path, most_bytes=10), case_of("small", 1), case_of("large", 9)

    def use(case, size, keep):
        with store.of(None, case, ["fp32"], keep=keep) as truths:
            (truths.folder / "truth").write_bytes(bytes(size))
            store.trim()
        store.trim()
        return store.has(small), store.has(large)

    assert use(small, 8, "within the limit") == (True, False)
    assert use(large, 99, "apart from the limit") == (True, True)
    assert use(large, 99, "no") == (True, False)
    assert use(large, 99, "within the limit") == (True, False)


def test_a_trial_that_lost_its_truth_to_the_machine_gets_one_more_try(tmp_path, monkeypatch):
    short = Truths(["timed"], [TrialWithoutTruth("offset", MachineFailed("out of memory"))])
    tries = [short, short._replace(found=["timed", "second"])]
    monkeypatch.setattr(CaseTruths, "_compute_trials", lambda *_: tries.pop(0))
    case = case_of("small", 1)
    pool = SimpleNamespace(step=nullcontext)
    with TruthStore(tmp_path, most_bytes=10).of(pool, case, ["fp32"], keep="no") as truths:
        assert truths.of_trials(case) is short and truths.may_have_lacked_room(case)
        assert truths.once_more(case).found == truths.of_trials(case).found == ["timed", "second"]
        assert not truths.may_have_lacked_room(case)
