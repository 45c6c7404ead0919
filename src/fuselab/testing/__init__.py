"""A test for a kernel, with no tolerance to pick. docs/testing.md describes it. It imports only torch."""

from fuselab.testing.assertion import assert_correct
from fuselab.testing.outcomes import Passed, WrongKernel

__all__ = ["Passed", "WrongKernel", "assert_correct"]
