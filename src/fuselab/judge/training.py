"""Makes a subject's training step, and finds out whether a contender has a backward pass of its own."""

from dataclasses import replace

import torch

from fuselab.judge.passes import ForwardAndBackward
from fuselab.judge.policy import TIMED
from fuselab.judge.subject import Subject
from fuselab.judge.trials import set_up
from fuselab.judge.values import is_continuous
from fuselab.pytorch.tensors import leaves


@torch.no_grad()
def in_training(subject: Subject, *, unmarked_inputs: bool) -> Subject | None:
    """Adds the backward pass to a subject. Returns None if nothing wants a gradient, or no output has one.

    Inputs and parameters want one if they require one. If no input does, then with `unmarked_inputs` all do that are
    continuous.
    """
    setup = set_up(subject, TIMED)
    with torch.device(subject.device):
        places = [place for place, x in enumerate(leaves(subject.draw_inputs())) if x.requires_grad]
    if unmarked_inputs and not places:
        places = [place for place, x in enumerate(leaves(setup.inputs)) if is_continuous(x)]
    names = setup.input_names
    parameters = tuple(name for name, parameter in setup.model.named_parameters() if parameter.requires_grad)
    inputs = {place: f"input {names[place]}" if names[place] in parameters else names[place] for place in places}
    if not (inputs or parameters):
        return None
    del setup
    passes = ForwardAndBackward(keywords=subject.passes.keywords, inputs=inputs, parameters=parameters)
    training = replace(subject, passes=passes)
    return training if leaves(set_up(training, TIMED).inputs[-1]) else None
