"""Words what a sweep recommends for a user's model."""

from typing import NamedTuple

from fuselab.analysis.advice import BACK_END, WORTHWHILE, Advice, Room, Steps
from fuselab.report.notation import comparison, digits, duration, joined, listed, with_interval
from fuselab.report.wording import on_overview
from fuselab.spec.shapes import short_names
from fuselab.store.records import Row

HOW_TO_GET = {
    "eager": "the model as it is",
    "compiled": "torch.compile(model)",
    "compiled_autotuned": 'torch.compile(model, mode="max-autotune-no-cudagraphs")',
    BACK_END: 'torch.compile(model, backend="fuselab")',
}
TRY_THE_BACK_END = (
    f"fuselab's back end runs that kernel where it expects a gain; add {BACK_END} to variants= to measure it."
)


class Recommendation(NamedTuple):
    """The four things that a user wants to know of a model, each in a few sentences."""

    use: list[str]
    fuse: list[str]
    sizes: list[str]
    untried: list[str]


def _use(advice: Advice) -> list[str]:
    row, rival, effect = advice.choice.row, advice.choice.rival, advice.choice.over_rival
    if rival and effect and advice.choice.is_in_doubt:
        return [
            "These timings are too noisy to tell.",
            f"At {advice.case.shape}, {rival.variant} reads {with_interval(effect.inverse)} as fast as {row.variant}.",
            "Sweep again on a quieter machine, or with a larger timing.budget_s.",
        ]
    if lead := advice.leads_of_tuned.get(advice.case.shape):
        return [
            f"Try {HOW_TO_GET[BACK_END]}.",
            f"At {advice.case.shape}, tuned is {digits(lead)}x faster than {row.variant}.",
            TRY_THE_BACK_END,
            f"Otherwise use {HOW_TO_GET[row.variant]}.",
        ]
    use = "Use" if row.precision == "fp32" else f"In {row.precision}, use"
    sentences = [f"{use} {HOW_TO_GET[row.variant]}."]
    took = f"At {advice.case.shape}, {row.variant} takes {duration(row.latency.median)}"
    if not (rival and effect):
        return [*sentences, f"{took}, and nothing else that one call gives was timed."]
    sentences.append(f"{took}, and is {comparison(effect)} {rival.variant}.")
    if effect.inverse.is_clear_gain:
        if held := advice.choice.rivals_sustained_gain:
            sentences.append(f"Under sustained load, {rival.variant} has {digits(held)}x its speed.")
        sentences.append(f"A gain under {WORTHWHILE - 1:.0%} is not worth the change.")
    return sentences


def _named(steps: Steps, part: str) -> str:
    """Lists the steps. `part` goes before those of which only a part is meant."""
    lists = [listed(steps.whole, most=6)] if steps.whole else []
    if steps.in_part:
        lists.append(f"{part} {listed(steps.in_part)}")
    return ", and ".join(lists)


def _taking(steps: Steps, how: str = "") -> str:
    verb = "takes" if steps.count == 1 else "take"
    return f", which {verb} {duration(steps.ms)}{how}" if steps.ms else ""


def _bound(room: Room) -> str:
    baseline = room.baseline
    products = (
        f"the library's products alone take {duration(room.gemm_ms)}, "
        f"and all of {baseline.variant} {duration(baseline.latency.median)}"
    )
    if not room.is_worthwhile:
        return f"Nothing: {products}."
    return f"Fusing every step could gain at most {digits(room.largest_gain)}x over the best baseline: {products}."


def _fuse(advice: Advice) -> list[str]:
    room, fused, left = advice.room, advice.fused, advice.left
    if not room:
        return ["That is not known: no trace that agrees with its timing shows a matrix product."]
    if not room.is_worthwhile:
        return [_bound(room)]
    sentences = [_bound(room)]
    if fused.count:
        sentences.append(f"fuselab fuses {_named(fused, 'a part of')}{_taking(fused, ' unfused')}.")
    if fused.count and advice.fusion_gain:
        outcome = f"{comparison(advice.fusion_gain)} {room.baseline.variant}"
        sentences.append(f"With that in one pass after the library's GEMM, the model is {outcome}.")
    if left.count:
        is_larger = left.ms is not None and fused.ms is not None and left.ms > fused.ms
        hint = ": a kernel of your own should start there" if is_larger else ""
        sentences.append(f"fuselab does not fuse {_named(left, 'the rest of')}{_taking(left)}{hint}.")
    return sentences


def _sizes(advice: Advice) -> list[str]:
    by_choice = advice.shapes_by_choice
    timed = [shape for shapes in by_choice.values() for shape in shapes]
    if len(timed) == 1:
        return ["Only one size has a reliable timing."]
    names = short_names(timed + [room.shape for room in advice.rooms])
    if len(by_choice) == 1 and None not in by_choice:
        sentences = ["The choice is the same at every size that was timed."]
    else:
        parts = [
            f"{name or 'in doubt'} at {listed([names[one] for one in shapes])}" for name, shapes in by_choice.items()
        ]
        sentences = [f"The choice is {'; '.join(parts)}."]
    leads = advice.leads_of_tuned
    if leads and advice.case.shape not in leads:
        gains = [f"{digits(lead)}x at {names[shape]}" for shape, lead in leads.items()]
        sentences += [f"But tuned beats it, by {listed(gains)}.", TRY_THE_BACK_END]
    if len(advice.rooms) > 1:
        by_gain = sorted(advice.rooms, key=lambda room: room.largest_gain)
        least, most = (f"{digits(room.largest_gain)}x at {names[room.shape]}" for room in (by_gain[0], by_gain[-1]))
        sentences.append(f"The most that fusion could gain runs from {least} to {most}.")
    return sentences


def _why_untimed(row: Row) -> str:
    if row.verdict.status == "skipped":
        return "was skipped"
    if row.verdict.status != "correct":
        return f"has the verdict {row.verdict.status}"
    return "had a disturbed timing" if row.timing else "was not timed"


def _untried(advice: Advice) -> list[str]:
    others = []
    if not advice.case.is_training:
        others.append("a training step")
    if not advice.on_gpu:
        others.append("a GPU")
    others.append(f"other types than {advice.case.precision}")
    sentences = [f"This advice does not cover {joined(others, 'or')}."]
    reasons = [f"{name} {_why_untimed(row)}" for name, row in advice.untimed.items() if row]
    if absent := [name for name, row in advice.untimed.items() if not row]:
        reasons.append(f"{listed(absent)} {'was' if len(absent) == 1 else 'were'} not in the sweep")
    if reasons:
        sentences.append(f"At {advice.case.shape}, {joined(reasons, 'and')}.")
    if advice.skipped:
        sentences.append(on_overview.skipped_cases(advice.skipped))
    return sentences


def recommendation(advice: Advice) -> Recommendation:
    """Words the advice for one model."""
    return Recommendation(use=_use(advice), fuse=_fuse(advice), sizes=_sizes(advice), untried=_untried(advice))
