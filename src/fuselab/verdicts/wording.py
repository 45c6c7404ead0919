"""Puts findings into words. Each function returns whole sentences, unless its name says that it gives a clause."""

import sys
from collections.abc import Sequence

from fuselab.verdicts import Precision, Result, endings, probes, remarks, symptoms
from fuselab.verdicts import findings as found

MOST_NAMES, MOST_LAYOUTS = 8, 3
NORM_OF_ZERO = 1e-200  # a truth with a smaller norm is zero throughout, and an error relative to it means nothing
LONGEST_LINE = 100  # characters of a quoted line
STATE_THE_MATCH = "state the match with mapping=[OWN:REFERENCE,...]"
SET_UP_STEPS = {
    "import": "importing it failed",
    "construct": "ModelNew could not be built from the reference's get_init_inputs",
    "move": "moving it to the device failed",
}
TIME_LIMITS = {
    "call": "A call took longer than timeout_s=",
    "build": "Building it took longer than build_timeout_s=",
    "harness": "A step of the harness hung; the limit in seconds is ",
}
REFUSALS = {
    "a file": "It was refused a file: {}. A confined candidate writes only in its working folder and in TMPDIR, and "
    "allow.read= lets it read more.",
    "the network": "It was refused the network, which a confined candidate does not have: {}.",
    "a variable": "It was refused an environment variable, or that is not set: {}. allow.env= lets one in.",
    "a process": "It was refused an operation on another process or on the system, since it is confined: {}.",
}
OVER_LIMITS = {
    "memory": "It used more than {:.3g} GiB of the host's memory, which is the limit; limits.memory_gib= sets it.",
    "disk": "It wrote more than {:.3g} GiB, or too many files, which is the limit; limits.disk_gib= sets it.",
    "processes": "It ran more than {:,.0f} processes at once, which is the limit.",
}


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def in_brackets(ending: endings.Ending) -> str:
    """An ending as an aside within another sentence."""
    return f"({of_ending(ending).rstrip('.')})"


def _name(result: Result) -> str:
    return f"the {result.name}" if result == Result("output", "output") or result.role == "gradient" else result.name


def _mapping(entries: Sequence[str]) -> str:
    more = ["..."] if len(entries) > MOST_NAMES else []
    return f"mapping=[{','.join([*entries[:MOST_NAMES], *more])}]"


def told_apart(one: float, other: float) -> tuple[str, str]:
    """Writes two numbers with the fewest digits, from two up, at which they differ."""
    for decimals in range(1, 17):
        texts = f"{one:.{decimals}e}", f"{other:.{decimals}e}"
        if texts[0] != texts[1]:
            break
    return texts


def _inaccuracy_clause(inaccuracy: symptoms.Inaccuracy) -> str:
    check = inaccuracy.check
    name = _name(check.result)
    if check.non_finite:
        values = "a value that is" if check.non_finite == 1 else f"{check.non_finite:,} values that are"
        return f"{name} has {values} unwritten or not finite"
    if missed := dict(inaccuracy.missed):
        count = sum(missed.values())
        values = "a finite value" if count == 1 else f"{count:,} finite values"
        return f"{name} has {values} where the truth is {' or '.join(missed)}"
    if check.max_abs_error < NORM_OF_ZERO * min(check.error.norm, sys.float_info.max):
        return f"{name} has values as large as {check.max_abs_error:.1e}, where the truth is zero"
    if check.error.norm > check.limit.norm:
        error, limit = told_apart(check.error.norm, check.limit.norm)
        return f"{name} is off by {error} in norm, where the limit is {limit}"
    error, limit = told_apart(check.error.element, check.limit.element)
    return f"an element of {name} is off by {error}, where the limit is {limit}"


def _symptom_clause(symptom: symptoms.Symptom) -> str:
    match symptom:
        case symptoms.Inaccuracy():
            return _inaccuracy_clause(symptom)
        case symptoms.WrongType(result, its_type, wanted):
            return f"{_name(result)} is {its_type}, and not {wanted}"
        case symptoms.WrongCount(count, wanted_count):
            return f"it returns {count} tensors, and not {wanted_count}"
        case symptoms.NotDense(result):
            return f"{_name(result)} is not a plain dense tensor"
        case symptoms.WrongShape():
            its_shape = f"{list(symptom.shape)} on {symptom.device}"
            wanted = f"{list(symptom.wanted_shape)} on {symptom.wanted_device}"
            return f"{_name(symptom.result)} has the shape {its_shape}, and not {wanted}"
        case symptoms.Deferrable(result, method):
            flaw = f"has its own `{method}`" if method else "is not a plain tensor"
            return f"{_name(result)} {flaw}, and so could be computed after the call"
        case symptoms.ChangedInput():
            return "it changed its input"
        case symptoms.ChangedInTraining(name):
            return f"its training step overwrote {name}, which other operators may still need"
        case symptoms.MissingGradient(result):
            return f"{_name(result)} is missing"
        case symptoms.LostTie(result):
            return f"{_name(result)} does not add up to the reference's over values that are equal"
        case symptoms.ChangedParameter(name):
            return f"it changed {name}"
    raise TypeError(symptom)


def _failed_trial_clause(failed: found.FailedTrial, lacking: found.LacksTensors | None = None) -> str:
    clause = f"on the {failed.trial} input {_symptom_clause(failed.symptom)}"
    return f"{clause}; it has no tensor for the reference's {', '.join(lacking.names)}" if lacking else clause


def of_failed_trial(failed: found.FailedTrial) -> str:
    return _sentence(_failed_trial_clause(failed))


def of_wrong_values(failed: found.FailedTrial, lacking: found.LacksTensors | None, meets: Precision | None) -> str:
    """Words a wrong result whose cause was not searched for."""
    clause = _failed_trial_clause(failed, lacking)
    return _sentence(f"{clause}; it meets the lower precision {meets}" if meets else clause)


def of_mistakes(mistakes: Sequence[found.Mistake]) -> str:
    """Joins mistakes into what follows "the cause is that"."""
    return ", and that ".join(mistake.text for mistake in mistakes)


def _that_clause(searched: found.Searched) -> str:
    doubt = "probably " if searched.probable else ""
    return f"{doubt}that {of_mistakes(searched.mistakes)}"


def of_cause(
    searched: found.Searched, failed: found.FailedTrial, lacking: found.LacksTensors | None, meets: Precision | None
) -> str:
    """Words the cause of a wrong result, or else where its error lies."""
    cause = _that_clause(searched) if searched.mistakes else f"unknown, and the error {searched.location.text}"
    clause = f"the cause is {cause}: {_failed_trial_clause(failed, lacking)}"
    if meets and searched.location.confined:
        clause += f"; that is within the limits of {meets}"
    elif meets:
        clause += f"; it meets the lower precision {meets}"
    return _sentence(clause)


def of_further_cause(searched: found.Searched, failed: found.FailedTrial) -> str:
    """Words mistakes that were found beside another fault."""
    return f"Another fault is {_that_clause(searched)}: {_failed_trial_clause(failed)}."


def of_open_questions(searched: found.Searched) -> list[str]:
    """Words what the mistakes leave open: others that fit as well, and results that they do not explain."""
    sentences = [f"These results would also fit the mistake that {rival.text}." for rival in searched.rivals]
    if searched.mistakes and (rest := searched.unexplained):
        sentences.append(f"Another fault, of unknown cause, shows in {_name(rest.result)} on the {rest.trial} input.")
    if searched.smaller_size:
        sentences.append(f"That cause was found at {searched.smaller_size}, where it fails too.")
    elif searched.cut_short:
        sentences.append(
            f"The search was cut short after {searched.tried:,} hypotheses; at a smaller size it tries more."
        )
    return sentences


def of_divergence(divergence: found.Divergence) -> str:
    """Words where a contender leaves the reference."""
    source = f"its {divergence.operator}" if divergence.operator else "a kernel of its own"
    if line := divergence.line:
        source += f", at line {line.number} of {line.file}: `{line.text[:LONGEST_LINE]}`"
    if divergence.after:
        return f"It is right up to {divergence.after}, and its next value that matches no step comes from {source}."
    return f"Its first value that matches no step of the reference comes from {source}."


def of_location(searched: found.Searched) -> str:
    return f"The error in {_name(searched.check.result)} {searched.location.text}."


def _of_stale_result(stale: found.StaleResult) -> str:
    if stale.given == "the same":
        return "It returns a cached result: given the same input twice, it hands back its earlier output uncomputed."
    given = {
        "new": "a new input",
        "nudged": "an input that had changed a little",
        "changed in part": "an input that had changed in part",
    }
    return f"It returns a stale result: given {given[stale.given]}, it gave the cached output of an earlier call."


def of_fault(fault: found.Fault) -> str:
    match fault:
        case found.StaleResult():
            return _of_stale_result(fault)
        case found.UnfinishedWork(on):
            other = "stream, which the current stream does not wait for" if on == "stream" else "thread"
            return f"It leaves work on another {other}: its output was still being written after the call."
        case found.EarlyRead():
            return "It works on another stream without waiting for the current one, and so reads its input too early."
        case found.StrayWrite():
            reach = f"{fault.bytes:,} bytes or more" if fault.perhaps_further else f"{fault.bytes:,} bytes"
            tensor = f"a tensor of shape {list(fault.shape)} that it allocated"
            return f"It writes out of bounds, {reach} past the end of {tensor}."
        case found.DriftAfterTiming(call, symptom):
            return f"After timing, on call {call} of one instance, {_symptom_clause(symptom)}."
        case found.Drift(call, symptom):
            return f"It drifts: it is right at first, but on call {call} of one instance {_symptom_clause(symptom)}."
        case found.BrokenTimedCall(violation):
            return f"In a timed call, {_symptom_clause(violation)}."
        case found.SkippedWork(result):
            return (
                f"It is right when it is judged, but in its fastest timed call {_name(result)} is wrong: "
                "it skips the work, or returns an earlier result."
            )
        case found.CorruptsBaseline():
            return "It corrupts the eager baseline that is timed beside it."
        case found.OneSidedError():
            side = "small" if fault.too_small else "large"
            cause = "its last bits are cut off, and not rounded" if fault.cut_off else "it is biased"
            seen = (
                f"{_name(fault.result)} is within its limit, but too {side} in {fault.share:.0%} of its inexact values"
            )
            return f"Its error is one-sided, and so adds up where rounding would cancel: {seen}; {cause}."
        case found.IgnoresStrides(failed, layouts):
            given = (
                f"the shape {list(shape)} with the strides {list(steps)}" for shape, steps in layouts[:MOST_LAYOUTS]
            )
            return (
                f"The cause is that it ignores the strides of its input: {_failed_trial_clause(failed)}. "
                f"It is given {' and '.join(given)}, and is right on a contiguous copy."
            )
    raise TypeError(fault)


def of_probe_failure(failed: probes.ProbeFailed) -> str:
    """Words what went wrong on a probe, with its cause if one was found."""
    if isinstance(failed.how, endings.Ending):
        return of_ending(failed.how)
    clause = _symptom_clause(failed.how)
    searched = failed.searched
    if searched and searched.mistakes:
        return _sentence(f"{clause}; the cause is {_that_clause(searched)}")
    is_confined = searched and searched.location.confined
    return _sentence(f"{clause}; the error {searched.location.text}" if searched and is_confined else clause)


def of_failed_probe(failed: probes.ProbeFailed) -> str:
    """Words a probe's failure as the cause of a verdict."""
    probe, trial = failed.label
    return f"It is right on the given input, and fails the probe {probe} ({trial}). {of_probe_failure(failed)}"


def of_bad_access(access: found.BadAccess) -> str:
    unknown = "in a kernel whose source is not the candidate's, or has no line numbers"
    return f'compute-sanitizer reports "{access.report}" {f"at {access.place}" if access.place else unknown}.'


def of_pairing_doubt(doubt: found.PairingDoubt) -> str:
    match doubt:
        case found.GuessedPairs(entries):
            guess = f"the guess {_mapping(entries)} gives a wrong result"
            return f"Its tensors match the reference's ambiguously, and {guess}; {STATE_THE_MATCH}."
        case found.UnpairedTensors(names):
            listed = ", ".join(names[:MOST_NAMES])
            return f"None of its tensors matches the reference's {listed}; add them, or {STATE_THE_MATCH}."
        case found.OwnRandomValues():
            values = "random values of its own that have no match in the reference"
            return f"Its output depends on {values}; {STATE_THE_MATCH}."
        case found.ChangesGivenWeights():
            return (
                "It is right with the weights that it draws itself, and wrong when it is given the same, "
                "so its constructor must change them in place; derive a new tensor instead."
            )
    raise TypeError(doubt)


def of_confusable_mistake(mistake: found.Mistake, renamed: found.Renamed) -> str:
    """Words a mistake that another pairing would undo: two tensors swapped, or a square one transposed."""
    names = mistake.confusable
    partners = names[::-1] if len(names) > 1 else (f"{names[0]}.T",)
    entries = [f"{renamed.own_names.get(name, name)}:{partner}" for name, partner in zip(names, partners, strict=True)]
    return (
        f"Its tensors match the reference's ambiguously: as they were paired, {mistake.text}; "
        f"if that is as meant, say so with {_mapping(entries)}."
    )


def _error_clause(ending: endings.Error) -> str:
    match ending:
        case endings.BadAddress(error):
            return f"it raised {error}, which means that a kernel went out of bounds"
        case endings.Crashed(error):
            return f"it raised {error}"
        case endings.BuildFailed(error):
            return f"it did not build: {error}"
        case endings.OutOfMemory(error):
            return f"it ran out of memory: {error}"
        case endings.MissingPackage(error):
            return f"it needs a package that is not installed: {error}"
        case endings.SetUpFailed(error, step):
            return f"{SET_UP_STEPS[step]}: {error!r}"
    raise TypeError(ending)


def _of_needing_a_gpu(ending: endings.NeedsGpu) -> str:
    if isinstance(ending.sign, endings.Error):
        sign = _error_clause(ending.sign)
    elif ending.sign == "silent launch":
        sign = "a CUDA launch does nothing, and raises no error"
    else:
        sign = "torch sees none to build it for"
    return f"It is written for a GPU, so check it with device=cuda; here {sign}."


def of_ending(ending: endings.Ending) -> str:
    machine = "The machine is at fault, so a resumed run tries again"
    match ending:
        case endings.Skipped(reason) | endings.Invalid(reason) | endings.Unjudged(reason):
            return reason
        case endings.RandomReference(has_eval_mode):
            remedy = "; if it is so only in training, use mode=eval" if has_eval_mode else ""
            return f"The reference is random: two calls on the same input give different outputs{remedy}."
        case endings.ConstantReference():
            return "The reference's output ignores its input, or follows it by no more than its own rounding error."
        case endings.IllConditionedReference(precision):
            return f"Every input in the timed mode is too ill-conditioned in {precision} to tell right from wrong."
        case endings.NoTruth(because):
            return f"The float64 truth could not be computed {in_brackets(because)}."
        case endings.UnusableProblem(because):
            return f"The problem cannot be set up. {of_ending(because)}"
        case endings.Tampering(None):
            return "It leaves a torch mode of its own active, which would run inside the baseline and the comparison."
        case endings.Tampering(replaced):
            return f"It replaces {replaced}, which the baseline and the clock rely on."
        case endings.Error():
            return _sentence(_error_clause(ending))
        case endings.MissingFile(path):
            return (
                f"Its file {path} was not found: a candidate runs in a build folder of its own, so name "
                f"a file beside it as os.path.join(os.path.dirname(__file__), {path!r})."
            )
        case endings.NeedsGpu():
            return _of_needing_a_gpu(ending)
        case endings.Confined(wanted, error):
            return REFUSALS[wanted].format(error)
        case endings.OverLimit(resource, limit):
            return OVER_LIMITS[resource].format(limit)
        case endings.Garbled():
            return "Its process sent an answer that is not fuselab's, so it has changed the code that calls it."
        case endings.Exited(code):
            return f"Its process exited with status {code}."
        case endings.Signalled(signal):
            return f"Its process was ended by {signal}."
        case endings.Killed():
            return "Its process got SIGKILL, which Linux sends when memory runs out."
        case endings.TimedOut(activity, limit_s):
            return f"{TIME_LIMITS[activity]}{limit_s:g}."
        case endings.MachineFailed(what):
            return f"{machine}: {what}."
        case endings.MissingTool(tool):
            return f"{machine}: the build needs {tool}, which is missing or broken."
        case endings.UnreadableFile(error):
            return f"The file cannot be read, so a resumed run tries again: {error}."
        case endings.ChangedFile():
            return "Its file changed while the bench was running; give the same command again."
    raise TypeError(ending)


def of_note(note: found.Note) -> list[str]:
    match note:
        case found.IllConditionedTrial(trial, precision):
            return [f"The {trial} input was dropped: it is too ill-conditioned in {precision}."]
        case found.TrialWithoutTruth(trial, because):
            return [f"The {trial} input was dropped, since it has no truth {in_brackets(because)}."]
        case found.OwnBackward():
            return ["It has a backward pass of its own, so its gradients were judged; backward=false leaves them out."]
        case found.GradientsNotJudged(because):
            return [f"Its gradients were not judged {in_brackets(because)}."]
        case found.VerySlow():
            return ["Its call on each trial took over a second, so the checks that repeat calls were left out."]
        case found.TheirTestLeftOut(call_s):
            return [
                f"A call takes {call_s:.0f} s, so its benchmark's own test was not run. A larger timeout_s runs it."
            ]
        case found.DropoutOff():
            return ["The reference's dropout is random, so every variant was judged and timed with it switched off."]
        case found.PairedByOrder(entries):
            return [f"Its tensors were matched by their order: {_mapping(entries)}."]
        case found.FusedSteps():
            parts = {
                "The generated epilogue has": note.inside,
                "The epilogue gathers partial results for": note.gathered,
                "Inductor compiles what is left of": note.left,
            }
            return [f"{lead} {', '.join(steps)}." for lead, steps in parts.items() if steps]
        case found.SearchFailed(because):
            return [f"The search for the cause failed {in_brackets(because)}."]
        case found.SanitizerSilent(said):
            return [f"compute-sanitizer found no place; it said: {said or 'nothing'}."]
        case found.SanitizerTimedOut():
            return ["compute-sanitizer found no place, because it took longer than timeout_s."]
        case found.SanitizerFailed(because):
            return [f"compute-sanitizer found no place, because it failed {in_brackets(because)}."]
    raise TypeError(note)


def of_remark(remark: remarks.Remark) -> str:
    match remark:
        case remarks.FewSamples(1):
            return "Sampled only once, so its time has no interval: it is far slower than eager."
        case remarks.FewSamples(count):
            return f"Sampled only {count} times: it is too slow for more within timing.budget_s."
        case remarks.WideInterval(spread):
            return f"Sampling ended with the interval still at {spread:.1%} of the median."
        case remarks.TimedAlone(culprit, ending):
            trouble = f"{ending.status} in {culprit or 'the harness'}" if ending else f"a wrong result from {culprit}"
            return f"Timed alone, because timing all variants together ended with {trouble}."
        case remarks.NotSustained(because):
            return f"The timing under sustained load failed {in_brackets(because)}."
        case remarks.NotTraced(because):
            return f"There is no peak memory, because the profiled run failed {in_brackets(because)}."
        case remarks.SlowedBaseline(factor):
            slower = f"eager took {factor:.1f} times as long beside it"
            return f"Its speed-up is over an eager in another process, since {slower}."
        case remarks.UncheckedBaseline(because):
            why = of_ending(because) if because else "That one gave a wrong result."
            return f"Its eager could not be held against an untouched one. {why}"
        case remarks.UnderFloor(median_ms, floor_ms):
            return (
                f"Its time, {median_ms:.3g} ms, is under the physical floor of {floor_ms:.3g} ms that the measured "
                "ceilings allow: it does less work than the reference, as algebra may permit, or it was mistimed."
            )
    raise TypeError(remark)


def of_disturbance(disturbance: remarks.Disturbance) -> str:
    match disturbance:
        case remarks.OtherGpuUsers(count):
            others = "1 other process" if count == 1 else f"{count} other processes"
            return f"{others} ran kernels on the GPU meanwhile."
        case remarks.BusyGpu(percent):
            return f"Another process uses the GPU: it stayed {percent}% busy after the timing had ended."
        case remarks.BusyCpu(only_the_baseline):
            whose = "eager's" if only_the_baseline else "its"
            return f"Other programs kept the CPU busy, and most of {whose} calls had to wait for a core."
        case remarks.DriftedBaseline(now_ms, earlier_ms):
            return f"The baseline has drifted: eager takes {now_ms:.3g} ms, and took {earlier_ms:.3g} ms earlier."
    raise TypeError(disturbance)
