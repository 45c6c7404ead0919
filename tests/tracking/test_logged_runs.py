"""What a store shows of a sweep, and what stays there when the sweep is logged again."""

import shutil

import pytest
from mlflow import MlflowClient

import made_up
from commands import fuselab, runs_in
from fuselab.spec.shapes import Shape
from fuselab.tracking import entries
from fuselab.tracking.descriptions import DESCRIPTION, LONGEST, OWN_PART, tags_for
from made_up import disturbed, row, saved, sweep, with_manifest

EAGER = row("eager", 2)


def logged(home, made, name="sweep"):
    """Logs a sweep from that folder, and returns the store's runs by their variants."""
    saved(made, home / name)
    done = fuselab(home, "log", name)
    assert done.returncode == 0, done.stderr
    return {run.data.params.get("variant", "summary"): run for run in runs_in(home)[1]}


def test_only_a_correct_row_with_an_undisturbed_time_has_a_tick_and_a_speedup(tmp_path):
    skipped = row("separate", status="skipped", cause="No compiler.")
    unjudged = row("compiled", status="unjudged", cause="The reference is random.")
    made = sweep(EAGER, row("fused", 1.23456789), disturbed(row("tuned", 0.005)), skipped, unjudged)
    runs = logged(tmp_path, made)
    assert {name for name, run in runs.items() if run.info.status == "KILLED"} == {"tuned", "separate", "compiled"}
    speedups = {name: run.data.metrics["speedup"] for name, run in runs.items() if "speedup" in run.data.metrics}
    assert speedups == {"eager": 1, "fused": 1.62}
    assert runs["fused"].data.metrics["latency_ms"] == 1.235
    assert runs["tuned"].info.run_name.startswith("disturbed: tuned")
    assert runs["tuned"].data.tags["status"] == "correct"
    assert "The machine was busy." in runs["tuned"].data.tags[DESCRIPTION]
    assert "1 with a disturbed timing" in runs["summary"].data.tags[DESCRIPTION]
    assert fuselab(tmp_path, "log", "sweep").stdout == "MLflow: 0 runs added to sqlite:///mlflow.db\n"


def test_a_disturbed_row_as_the_release_logged_it_loses_its_tick_and_its_speedup(tmp_path):
    fused = row("fused", 0.005)
    before = logged(tmp_path, sweep(EAGER, fused))  # the release's checksum does not tell the two apart
    after = logged(tmp_path, sweep(EAGER, disturbed(fused)))
    assert before["fused"].data.metrics["speedup"] == 400
    assert after["fused"].info.status == "KILLED"
    assert "speedup" not in after["fused"].data.metrics


def test_a_renamed_folder_takes_all_its_runs_with_it_and_frees_its_old_name(tmp_path):
    first = with_manifest(sweep(EAGER, row("fused", 1)), id="a" * 32)
    before = logged(tmp_path, first, "out")
    shutil.move(tmp_path / "out", tmp_path / "before")
    assert "2 now have the label before" in fuselab(tmp_path, "log", "before").stdout
    logged(tmp_path, with_manifest(first, id="b" * 32), "out")
    client, runs = runs_in(tmp_path)
    assert {(run.data.tags["sweep"][0], run.data.tags["label"]) for run in runs} == {("a", "before"), ("b", "out")}
    assert len(runs) == 6
    assert client.get_run(before["summary"].info.run_id).info.run_name.startswith("summary of sweep before,")


def test_an_unfinished_summary_says_so_and_keeps_peoples_notes_and_tags_through_resumes(tmp_path):
    whole = sweep(EAGER, row("fused", status="skipped", cause="No compiler."), row("tuned", 1))
    runs = logged(tmp_path, whole.model_copy(update={"rows": whole.rows[:2]}))
    summary = runs["summary"]
    assert summary.info.status == "KILLED"
    assert summary.info.run_name.startswith("2 of 3 rows")
    client = runs_in(tmp_path)[0]
    for run in (summary, runs["fused"]):
        client.set_tag(run.info.run_id, DESCRIPTION, f"{run.data.tags[DESCRIPTION]}\n\nThe fan was off.")
        client.set_tag(run.info.run_id, "owner", "me")

    resumed = logged(tmp_path, whole)["summary"]
    assert (resumed.info.run_id, resumed.info.status) == (summary.info.run_id, "FINISHED")
    assert "of 3 rows" not in resumed.info.run_name + resumed.data.tags[DESCRIPTION]

    runs = logged(tmp_path, sweep(EAGER, row("fused", 1), row("tuned", 1)))  # rows_skipped goes, so the run does too
    assert runs["summary"].info.run_id != summary.info.run_id
    own, note = runs["summary"].data.tags[DESCRIPTION].split("\n\n")
    assert "Its rows: 3 correct." in own
    assert note == runs["fused"].data.tags[DESCRIPTION] == "The fan was off."
    assert runs["summary"].data.tags["owner"] == "me"


@pytest.mark.parametrize(
    ("old_tags", "expected"),
    [
        ({DESCRIPTION: "Mine.", OWN_PART: "Old."}, "Mine."),
        ({DESCRIPTION: "Mine. Old. More.", OWN_PART: "Old."}, "Mine. New. More."),
        ({DESCRIPTION: "Mine."}, "New.\n\nMine."),
        ({DESCRIPTION: "New. Mine."}, "New. Mine."),
        ({DESCRIPTION: "x" * LONGEST}, "x" * LONGEST),
    ],
    ids=["rewritten", "added to", "where there was none", "in a store of the release", "at the limit"],
)
def test_a_note_stays_however_it_was_written(old_tags, expected):
    assert tags_for("New.", old_tags)[DESCRIPTION] == expected


@pytest.mark.parametrize("step", ["log_batch", "set_terminated"])
def test_logging_that_was_cut_short_gives_no_metric_a_second_point(tmp_path, monkeypatch, step):
    def stop(*_, **__):
        raise KeyboardInterrupt

    made = sweep(EAGER)
    saved(made, tmp_path / "sweep")
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, step, stop)
        assert fuselab(tmp_path, "log", "sweep").returncode == 130
    eager = logged(tmp_path, made)["eager"]
    client, runs = runs_in(tmp_path)
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    assert {len(client.get_metric_history(eager.info.run_id, name)) for name in eager.data.metrics} == {1}


def test_an_attempts_name_starts_with_its_problem_and_sample():
    made = made_up.bench(**{"a-model-with-a-long-name": {12: ["wrong", 2]}})
    names = [entry.name for entry in entries.of_rows(made.manifest, made.rows)]
    assert [name[:17] for name in names] == ["L1 P12 S0 a-model", "L1 P12 S1 a-model"]


def test_a_name_that_is_too_long_keeps_both_its_ends():
    long = row("eager", 1, shape=Shape.of_gemm(7, 8, 9)).model_copy(update={"workload": "w" * 240})
    (entry,) = entries.of_rows(sweep(EAGER).manifest, [long])
    assert len(entry.name) <= 250
    assert entry.name.startswith("eager w") and entry.name.endswith("w 7x8x9")
