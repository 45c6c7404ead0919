import pytest
import torch

from fuselab import cli
from fuselab.cluster import multirun
from fuselab.spec import config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bacth=4", "unknown key 'bacth'; did you mean 'batch'?"),
        ("+bacth=4", "did you mean 'batch'?"),
        ("timing.budget=1", "did you mean 'timing.budget_s'?"),
        ("experiment=smok", "did you mean 'smoke'?"),
        ("variants=[eager,fusd]", "unknown variant 'fusd'; did you mean 'fused'?"),
        ("workloads=[batchnorm]", "did you mean 'scale_batchnorm'?"),
        ("device=cdua", "did you mean 'cuda'?"),
        ("batch=0", "batch=0: Input should be greater than or equal to 1"),
        ("in_features=[8,-1]", "in_features=-1"),
        ("batch=1.5", "valid integer"),
        ("batch=true", "valid integer"),
        ("batch=[]", "at least 1 item"),
        ("batch=1,2", "batch=[a,b]"),
        ("out_features=9999999999", "less than or equal to 1073741824"),
        ("shapes.cpu=[4x4]", "BATCHxINxOUT"),
        ("timeout_s=0", "greater than 0"),
        ("seed=-1", "seed=-1"),
        ("~seed", "seed"),
        ("out=${nowhere}", "nowhere"),
        ("smoke", "key=value"),
        ("tracking.uri=./mlruns", "sqlite:///mlflow.db"),
        ("workloads=[sigmoid_residual] variants=[separate_atomic]", "none of the variants"),
        ("out=/proc/version", "neither a sweep folder nor empty"),
        ("strict=true", "of `fuselab check` only"),
        ("precision=tf32", "in fp32, bf16 or fp16"),
        ("precision=bf16 variants=faulty_*", "in bf16"),
        ("-m seed=0,1", "can differ only in"),
        ("-m batch=1,2 hydra/launcher=joblib", "unknown launcher"),
        ("-m batch=range(1,9999)", "limit is 1,000"),
        ("-m hydra/launcher=submitit_local hydra.launcher.qeue=a", "qeue"),
        (
            " ".join(
                f"{key}=[{','.join(map(str, range(1, 100)))}]" for key in ("batch", "in_features", "out_features")
            ),
            "limit is 100,000",
        ),
        pytest.param(
            "device=cuda", "use device=cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
    ids=lambda text: text[:30],
)
def test_bad_configuration_exits_2_and_writes_nothing(overrides, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["sweep", *overrides.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["2026_10_01", "1.10", "007", "1e3", "true", "a,b", "a=b", "[a]", "it's (2)", "模型"])
def test_a_folder_and_an_experiment_are_named_as_typed(text):
    loaded = config.load(multirun.split([f"out={text}", f"tracking.experiment={text}"], []).whole)
    assert loaded.out == loaded.tracking.experiment == text


def test_names_are_taken_as_typed_and_hydras_own_forms_still_hold(monkeypatch):
    monkeypatch.setenv("WHERE", "there")
    outs = [config.load([f"out={text}"]).out for text in ("'a,b'", "a\\,b", "${oc.env:WHERE}/1,2", "null")]
    assert outs == ["a,b", "a,b", "there/1,2", None]
    assert config.load(["variants=[1.10, 007,模型,my kernel]"]).variants == ["1.10", "007", "模型", "my kernel"]
    assert config.load(multirun.split(["workloads=1_0,[a#2,b*]"], ["workloads"]).whole).workloads == [
        "1_0",
        "a#2",
        "b*",
    ]
