"""Jobs through submitit's local launcher, and the sharing of devices."""

import os
import signal
from contextlib import ExitStack
from unittest.mock import Mock

import pandas as pd
import pytest

from attempts import LINEAR, write
from commands import TINY, eventually, fuselab, marked, running, runs_in
from fuselab.cluster import launching, multirun
from fuselab.plan import experiment
from fuselab.plan.check import Check
from fuselab.plan.sweep import Sweep
from fuselab.run import devices, filling
from fuselab.run.locks import Turn
from fuselab.runtime.process import Limits
from fuselab.runtime.roles import Role, WorkerId
from fuselab.tasks import remote
from made_up import GPU

LOCAL = ["sweep", *TINY, "-m", "hydra/launcher=submitit_local", "trace=false", "out=sweep"]


def jobs_of(home):
    return [
        process for process in marked(home) if process.is_running() and "submitit.core._submit" in process.cmdline()
    ]


def test_the_jobs_together_are_one_sweep():
    made = multirun.split(
        ["batch=2,[3,4]", "variants=[eager,eager],[eager,fused]", "seed=1", "hydra.launcher.mem_gb=8"],
        Sweep().splittable,
    )
    assert made.whole == ["batch=[2,3,4]", "variants=[eager,eager,fused]", "seed=1"]
    assert len(made.jobs) == 4 and made.jobs[-1] == ["batch=[3,4]", "variants=[eager,fused]", "seed=1"]
    assert made.launcher == ["hydra.launcher.mem_gb=8"]


@pytest.mark.slow
def test_a_job_that_is_killed_costs_its_own_rows_and_the_same_command_fills_them_in(tmp_path, device):
    command = [*LOCAL, "batch=2,3", "variants=eager,fused", f"device={device}"]
    with running(tmp_path, *command) as sweep:
        eventually(lambda: len(jobs_of(tmp_path)) == 4)
        jobs_of(tmp_path)[0].kill()
        said = sweep.communicate(timeout=600)[0]
        eventually(lambda: not marked(tmp_path), 10)
    assert sweep.returncode == 1 and "failed: it was killed" in said and "Waiting for" not in said
    assert len(pd.read_csv(tmp_path / "sweep/results.csv")) == 3 and len(runs_in(tmp_path)[1]) == 4
    assert "3 of its 4 rows" in (tmp_path / "sweep/report.html").read_text()
    assert any("Waiting for" in log.read_text() for log in (tmp_path / "sweep/.jobs").glob("*.out"))

    assert fuselab(tmp_path, *command).returncode == 0
    table = pd.read_csv(tmp_path / "sweep/results.csv")
    assert len(table) == 4 and table.speedup.notna().all() and set(table.device) == {device}
    assert len(runs_in(tmp_path)[1]) == 5


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "kill -9"])
@pytest.mark.slow
def test_no_local_job_outlives_the_command(tmp_path, how):
    with running(
        tmp_path, *LOCAL, "batch=2,3", f"in_features={list(range(1, 200))}".replace(" ", ""), "variants=eager"
    ) as sweep:
        eventually(lambda: any(tmp_path.glob("sweep/records/*/*/*.json")))
        os.kill(sweep.pid, how)
        eventually(lambda: not marked(tmp_path), 60)
    assert len(list(tmp_path.glob("sweep/records/*/*/*.json"))) < 398


@pytest.mark.parametrize("recovers", [True, False])
def test_jobs_in_hidden_partitions_are_waited_for_and_a_failing_squeue_is_named(
    tmp_path, monkeypatch, capsys, recovers
):
    """A stand-in for squeue fails twice, and then lists the job once, if it is asked for all."""
    script = f"""#!/bin/sh
        echo >> {tmp_path}/calls
        case $(wc -l < {tmp_path}/calls)-{recovers} in
            [12]-* | *-False) echo "Unable to contact slurm controller" >&2; exit 1;;
            3-*) [ "$1$SQUEUE_PARTITION" = --all ] && echo 7_0;;
        esac; true"""
    (tmp_path / "squeue").write_text(script)
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setattr(launching, "POLL_S", {"slurm": 0})
    monkeypatch.setattr(launching, "PATIENCE_S", 1800 if recovers else 0)
    job = Mock(job_id="7_0", **{"paths.result_pickle.exists.return_value": False})
    (failure,) = launching._watch(Mock(**{"submit_array.return_value": [job]}), "slurm", {"a": None})
    assert ("it was killed" if recovers else "may go on") in failure.text and not job.cancel.called
    assert len((tmp_path / "calls").read_text()) == (4 if recovers else 1)
    assert capsys.readouterr().out.count("Unable to contact slurm controller") == 1


@pytest.mark.slow
def test_what_every_job_refuses_is_bad_usage(tmp_path):
    done = fuselab(tmp_path, *LOCAL, "batch=2,3", "variants=eager", "device=cuda:99")
    assert done.returncode == 2 and "device=cuda:99, but" in done.stderr


class TwoGpus:
    def call(self, _worker, task, argument):
        if task == remote.machine.devices:
            return {"cuda:0": "gpu-a", "cuda:1": "gpu-b"}
        return ["cuda:0", "cuda:1"] if task == remote.machine.like else GPU.model_copy(update={"device": argument})

    def reach(self, _):
        pass


def test_each_reservation_takes_a_free_gpu_and_waits_when_there_is_none(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ExitStack() as first, ExitStack() as second, ExitStack() as third:
        monkeypatch.setattr(devices.time, "sleep", lambda _: second.close())
        claims = [held.enter_context(devices.reserve(TwoGpus(), "auto")) for held in (first, second, third)]
    assert [claim.machine.device for claim in claims] == ["cuda:0", "cuda:1", "cuda:1"]
    assert capsys.readouterr().out.count("Waiting for cuda:0 or cuda:1") == 1


def test_checks_share_a_gpu_and_wait_only_for_each_others_turns(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ExitStack() as held, ExitStack() as turns:
        monkeypatch.setattr(devices.time, "sleep", lambda _: turns.close())
        checks = [held.enter_context(devices.reserve(TwoGpus(), "auto", in_turns=True)) for _ in "abc"]
        assert [check.machine.device for check in checks[:2]] == ["cuda:0", "cuda:1"]
        assert list(checks[1].identities) == ["cuda:1", "cuda:0"] and "Waiting" not in capsys.readouterr().out
        for turn in map(Turn, ("gpu-a", "gpu-b")):
            assert turn.take()
            turns.callback(turn.give_up)
        held.enter_context(devices.reserve(TwoGpus(), "auto", in_turns=True))
        assert "Waiting" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "jobs"),
    [
        ([], [("eager compiled accelerated c0 c1 c2 c3 c4 c5 c6 c7", 1), ("eager c8 c[9]", 1)]),
        (["variants=c0,[c1,compiled]"], [("eager c0", 1), ("eager compiled c1", 1)]),
        (["variants=c0", "input_size=[1,2],3"], [("eager c0", 2), ("eager c0", 1)]),
    ],
)
def test_a_check_is_divided_by_its_overrides_or_else_by_its_candidates(tmp_path, overrides, jobs):
    reference, attempts = write(tmp_path, LINEAR, dict.fromkeys([*(f"c{n}" for n in range(9)), "c[9]"], ""))
    request = Check.of_paths(reference, [attempts])
    made = multirun.split([*overrides, "hydra/launcher=submitit_local"], request.splittable)
    whole = experiment.define(request, made.whole)
    shares = [whole.share(share) for share in multirun.jobs_of(whole, made).shares.values()]
    sizes = [len(share.config.sizes.get("input_size", [0])) for share in shares]
    assert list(zip((" ".join(v.name for v in s.selection.variants) for s in shares), sizes, strict=True)) == jobs


def test_a_job_without_eager_still_times_its_variant_beside_it(tmp_path):
    overrides = [*TINY, "variants=eager,eager_bf16", "hydra/launcher=submitit_local", "trace=false", f"out={tmp_path}"]
    made = multirun.split(overrides, Sweep().splittable)
    whole = experiment.define(Sweep(), made.whole)
    filling.fill_share(whole, multirun.jobs_of(whole, made).shares["variants=[eager_bf16]"])
    (row,) = whole.folder.read().rows
    assert row.variant == "eager_bf16" and row.timing.baseline_ms and whole.folder.read_manifest().planned_rows == 2


def test_workers_on_the_cpu_see_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with remote.new_pool(Limits(60, 60)) as pool, devices.reserve(pool, "cpu"):
        assert pool.call(WorkerId(Role.JUDGE), os.getenv, "CUDA_VISIBLE_DEVICES") == ""
        assert list(pool.call(WorkerId(Role.JUDGE), remote.machine.devices, "auto")) == ["cpu"]
