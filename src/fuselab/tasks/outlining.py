"""The task that finds a user's model's GEMMs and their epilogues, with torch.export."""

from dataclasses import replace

import torch

from fuselab.judge.passes import ForwardAndBackward
from fuselab.pytorch.state import copy_of
from fuselab.pytorch.tensors import copy_inputs, leaves
from fuselab.spec.cases import Case
from fuselab.spec.workloads import Outline
from fuselab.tasks.instances import setup_of
from fuselab.tasks.state import clean_state
from fuselab.text import printable
from fuselab.verdicts.endings import Halt, Skipped

LONGEST_ERROR = 300


def _first_line(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}".splitlines()[0][:LONGEST_ERROR].rstrip("."))


def outline(case: Case) -> Outline:
    """Calls the model once, and then exports it. It halts if the model refuses the case's sizes."""
    from fuselab.variants import traced  # seconds of imports, which the fork server need not wait for

    with clean_state(case):
        try:
            setup = setup_of(case)
            passes = setup.subject.passes
            arguments = setup.inputs[:-1] if isinstance(passes, ForwardAndBackward) else setup.inputs
            outputs = leaves(copy_of(setup.model, share=True)(*copy_inputs(arguments)))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise Halt(Skipped(f"The model refuses these sizes: {_first_line(error)}.")) from error
        ends = {end.item() for output in outputs if output.numel() > 1 for end in (output.min(), output.max())}
        try:
            if isinstance(passes, ForwardAndBackward):
                found = traced.outline_of_training(setup.model, passes.tracked(arguments)[0])
            else:
                found = traced.outline(setup.model, arguments)
        except Exception as error:
            found = Outline(untraceable=f"torch.export cannot trace the model: {_first_line(error)}.")
        return replace(found, constant=float(ends.pop()) if len(ends) == 1 else None)
