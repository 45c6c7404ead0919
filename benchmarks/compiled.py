"""Times a model under the back end, against the better of eager and Inductor."""

from functools import partial

import torch

import fuselab.nn
from errors import relative_errors, step, truths_of
from fuselab.nn import compiler
from fuselab.report.notation import duration
from subjects import Subject
from tables import speed_up
from wall_clock import Timed, median_seconds

COLUMNS = ["eager", "Inductor", "enable()", "the back end", "the back end's errors", "eager's errors"]


def row(subject: Subject) -> list[str]:
    """Measures a training step in fp32, under `enable` too. The model must have no dropout."""
    torch.compiler.reset()
    model = subject.model
    gradient = torch.randn_like(model(subject.x))
    with_inductor = torch.compile(model, backend="inductor")
    with_ours = torch.compile(model, backend=compiler.backend)
    eager, inductor, back_end = (partial(step, one, subject.x, gradient) for one in (model, with_inductor, with_ours))
    truths = truths_of(subject, gradient)
    errors = [relative_errors(call(), truths) for call in (back_end, eager)]
    del truths
    calls = [Timed(eager), Timed(inductor), Timed(eager, fuselab.nn.enable), Timed(back_end)]
    seconds = median_seconds(calls, subject.x.device.type, burst_s=0.1)
    theirs = [duration(1e3 * one) for one in seconds[:2]]
    return [subject.name, *theirs, *(speed_up(min(seconds[:2]), ours) for ours in seconds[2:]), *errors]


def half_type_row(subject: Subject) -> list[str]:
    """Measures inference and a training step in bf16."""
    torch.compiler.reset()
    model = subject.model.bfloat16()
    x = subject.x.bfloat16().requires_grad_()
    gradient = torch.randn_like(model(x))
    ways = model, torch.compile(model, backend="inductor"), torch.compile(model, backend=compiler.backend)
    inference = [Timed(partial(way, x), torch.no_grad) for way in ways]
    training = [Timed(partial(step, way, x, gradient)) for way in ways]
    seconds = (median_seconds(calls, x.device.type, burst_s=0.03) for calls in (inference, training))
    return [subject.name, *(speed_up(min(theirs), ours) for *theirs, ours in seconds)]
