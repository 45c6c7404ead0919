import os

import pytest

import made_up
from attempts import LINEAR, check
from fuselab import cli
from fuselab.profiling import counters
from fuselab.store.folder import SweepFolder


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "ncu is not on the PATH"),
        ("echo '==ERROR== ERR_NVGPUCTRPERM - no permission'; exit 1", "ERR_NVGPUCTRPERM"),
    ],
)
def test_profile_says_so_where_ncu_is_missing_or_refused(tmp_path, monkeypatch, capsys, script, message):
    folder, sweep = SweepFolder(tmp_path), made_up.sweep(made_up.row("fused", 1))
    folder.save(sweep.manifest.model_copy(update={"config": {"variants": ["fused"]}}))
    folder.add(sweep.rows[0])
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ncu").chmod(0o755)
    for overrides in ([], ["variants=[fused,tuned]"]):  # the sweep has no row of tuned
        assert cli.main(["profile", str(tmp_path), *overrides]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("capability", [90, 120])
def test_a_metric_that_the_gpu_lacks_costs_only_its_own_column(tmp_path, monkeypatch, capability):
    ranges = "".join(f"<default domain>:{name}:" for name in ("sigmoid_residual", made_up.SHAPE, "_u6a21_1"))
    script = f"""#!/bin/sh
        for name in dram__bytes_read dram__bytes_write sm__pipe_tensor_cycles_active; do
            case "$*" in *$name.*) echo "==ERROR== Failed to find metric regex:^$name\\.(sum|avg)"; exit 9;; esac
        done
        until [ $1 = --metrics ]; do shift; done
        echo "Kernel Name,Push/Pop_Range,$2" | sed 's/[^,]*/"&"/g'
        echo '"gemm","{ranges}",'$(echo $2 | sed 's/[^,]*/"1"/g')"""
    (tmp_path / "ncu").write_text(script)
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    row = made_up.row("eager", 1).model_copy(update={"variant": "模:1"})
    (kernel,) = counters.collect(["program"], [row], made_up.GPU.model_copy(update={"capability": capability}), 60)
    assert kernel.values.keys() == set(counters.METRICS.values()) - {"tensor_pipe_percent"}


@pytest.mark.slow
def test_a_checks_candidate_is_called_under_ncu_only_by_leave_and_unless_it_was_edited(tmp_path, monkeypatch, capsys):
    """A stand-in for ncu runs the program on the CPU, and reports one kernel."""
    noting = LINEAR.candidate(top=f"if 'UNDER_NCU' in os.environ: open('{tmp_path}/ran', 'w')")
    check(tmp_path, LINEAR, {"mine": noting}, "batch=5")
    folder = SweepFolder(tmp_path / "out")
    made = folder.read()
    folder.save(
        made.manifest.model_copy(update={"machine": made.manifest.machine.model_copy(update={"capability": 90})})
    )
    for row in made.rows:  # the tests' own load must not keep a row from being chosen
        folder.add(row.model_copy(update={"timing": row.timing.model_copy(update={"disturbed": ""})}))
    ranges = "".join(f"<default domain>:{name}:" for name in ("model", "batch_size=5", "mine"))
    table = f'"Kernel Name","Push/Pop_Range","dram__bytes_read.sum"\n"gemm","{ranges}","64"'
    script = f"#!/bin/sh\nuntil [ $1 = base ]; do shift; done; shift\nUNDER_NCU=1 \"$@\" && echo '{table}'\n"
    (tmp_path / "ncu").write_text(script)
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert cli.main(["profile", str(folder.path)]) == 2 and not (tmp_path / "ran").exists()
    assert "mine would run unconfined" in capsys.readouterr().err
    assert cli.main(["profile", str(folder.path), "variants=mine", "confine=false"]) == 0
    assert (tmp_path / "ran").exists()
    assert [(k.variant, k.values) for k in folder.read().counters.kernels] == [("mine", {"dram_read_bytes": 64})]
    (tmp_path / "attempts/mine.py").write_text(LINEAR.candidate())
    assert cli.main(["profile", str(folder.path)]) == 2 and "candidate mine has changed" in capsys.readouterr().err
