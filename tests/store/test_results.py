import pytest

import made_up
from fuselab.store import results


@pytest.mark.parametrize(
    ("status", "passes", "kernelbench", "their_status"),
    [
        ("wrong", None, None, None),
        ("correct", None, None, None),
        ("crashed", False, "fail", "RUNTIME_ERROR"),
        ("build_failed", None, "fail", "COMPILE_ERROR"),
        ("timeout", None, "fail", "TIMEOUT"),
    ],
)
def test_a_benchmarks_test_that_was_not_run_fails_only_what_cannot_run(status, passes, kernelbench, their_status):
    made = made_up.bench(run={1: [status]})
    row = made.rows[0].model_copy(
        update={"verdict": made_up.row("eager", status=status, passes_allclose=passes).verdict}
    )
    made = made_up.with_manifest(made, bench=made.manifest.bench.model_copy(update={"benchmark": "SOL-ExecBench"}))
    (line,) = results.rows_for_json(made.model_copy(update={"rows": [row]}))
    assert (line["kernelbench"], line["their_status"]) == (kernelbench, their_status)
