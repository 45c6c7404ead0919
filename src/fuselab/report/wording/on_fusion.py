"""Sentences on what fusing the library's epilogue gains."""

from collections.abc import Sequence

from fuselab.analysis.fusion import CLOSE, FusionGain, GainPastTheBound, GemmShare, Prediction
from fuselab.analysis.kernels import TraceConflict
from fuselab.report.notation import counted, digits, times
from fuselab.report.wording import on_kernels


def _gain_at_its_shape(gain: FusionGain) -> str:
    doubt = "" if gain.effect.is_clear else " (within the noise)"
    return f"{times(gain.effect)} at {gain.shape}{doubt}"


def gains(found: Sequence[FusionGain]) -> str:
    """Gives the least gain and the largest."""
    if not found:
        return ""
    if not any(gain.saves_a_pass for gain in found):
        return "No product has two steps that fuselab can fuse after it, so separate and fused make the same passes."
    least = _gain_at_its_shape(min(found, key=lambda gain: gain.effect.value))
    most = _gain_at_its_shape(max(found, key=lambda gain: gain.effect.value))
    extent = f"from {least} to {most}" if len(found) > 1 else least
    return f"Fusing the library's epilogue gives {extent}."


def outcome(prediction: Prediction) -> str:
    """Says for a table's cell how one prediction fared."""
    if prediction.is_close:
        text = f"within {CLOSE:.0%}"
    elif prediction.falls_short:
        text = "saves less"
    else:
        text = "saves more"
    return f"{text}, but noisy" if prediction.is_noisy else text


def _shortfalls(short: Sequence[Prediction]) -> str:
    cached = sum(one.fits_cache for one in short)
    if not cached:
        return f"It saves less at {len(short)}."
    return (
        f"It saves less at {len(short)}; "
        f"at {cached} of those the output fits in the last-level cache, which the prediction ignores."
    )


def predictions(found: Sequence[Prediction]) -> str:
    """Counts the outcomes that the table shows."""
    if not found:
        return ""
    close = sum(one.is_close for one in found)
    short = [one for one in found if one.falls_short]
    more = len(found) - close - len(short)
    noisy = sum(one.is_noisy for one in found)
    shapes = counted(len(found), "shape")
    sentences = [f"The time that it saves is within {CLOSE:.0%} of the prediction at {close} of {shapes}."]
    if short:
        sentences.append(_shortfalls(short))
    if more:
        sentences.append(f"It saves more at {more}.")
    if noisy:
        sentences.append(f"At {noisy} of the shapes the noise is larger than the prediction, and so cannot test it.")
    return " ".join(sentences)


def bound(found: GemmShare | GainPastTheBound | TraceConflict | None) -> str:
    """Says how much any fusion could gain, or why the trace does not tell."""
    match found:
        case GemmShare():
            return (
                f"The GEMM takes {found.gemm_ms / found.total_ms:.1%} of the kernels' time in separate, "
                f"so an epilogue that cost nothing would gain {digits(found.largest_gain)}x."
            )
        case GainPastTheBound(measured):
            why = f"its epilogue is too short to explain fusion's {times(measured)}"
            return f"The trace of separate is set aside: {why}."
        case TraceConflict():
            return on_kernels.trace_conflict(found)
    return ""
