"""The command line's help, and what it says to someone who has used other tools."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from attempts import LINEAR, put
from commands import fuselab
from fuselab import __version__, cli
from fuselab.spec import config, keys


def printed(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        cli.main(words)
    return capsys.readouterr().out


def test_the_version_is_the_packages(capsys):
    assert printed(capsys, "--version") == f"fuselab {__version__}\n"
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
    assert project["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "fuselab.__version__"}


def test_every_key_is_in_the_help_of_the_commands_that_take_it(capsys):
    listed = {name: set(re.findall(r"^  ([\w.]+)=", printed(capsys, name, "--help"), re.M)) for name in cli.COMMANDS}
    every_key = {"experiment", "NAME", *config._keys(config.Config)} - {"sizes"}
    assert set().union(*listed.values()) == every_key
    assert listed["compare"] == {"threshold"} and not listed["report"]
    assert listed["bench"] - listed["check"] == {"problems", "workloads"}
    assert listed["repeat"] == (listed["sweep"] | listed["bench"]) - {"experiment"}


@pytest.mark.parametrize("command", [name for name, command in cli.COMMANDS.items() if command.overrides])
def test_the_examples_in_the_help_are_valid(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("DIR").mkdir()
    examples = [f"{key.name}={key.example}" for key in cli.COMMANDS[command].overrides]
    assert config.load(examples, [keys.FILE_SIZE.name]) != config.load([])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    files = {
        "model.py": f"H = 8\n{LINEAR.reference}",
        "attempts/good.py": LINEAR.candidate(),
        "heir.py": "class ModelNew(Model):\n    pass\n",
        "level1/1_a.py": LINEAR.reference,
        "run/level_1_problem_1_sample_0_kernel.py": LINEAR.candidate(),
    }
    put(home, files)
    return home


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("check model.py attempts --precision bf16", "write precision=bf16"),
        ("check --precision=bf16 model.py attempts", "write precision=bf16"),
        ("check model.py attempts --presicion bf16", "write precision=bf16"),
        ("check --strict model.py attempts", "write strict=true"),
        ("check model.py --H 64", "write H=64"),
        ("check model.py --batch-size 16", "write batch_size=16"),
        ("sweep --no-trace", "write trace=false"),
        ("sweep --timeout-s 5", "write timeout_s=5"),
        ("sweep --variants [a,b]", "write 'variants=[a,b]'"),
        ("ui --port 5001", "write tracking.port=5001"),
        ("log out --tracking-uri http://me:secret@host", "write tracking.uri=http://me:***@host"),
        ("sweep --verbose", "`fuselab sweep --help` lists"),
        ("report out --out there", "`fuselab report --help` lists"),
        ("report out a=b", "takes nothing more"),
        ("check attempts/good.py model.py", "swapped, for the reference comes first: fuselab check model.py attempts/"),
        ("check attempts heir.py model.py", "fuselab check model.py attempts heir.py"),
        ("check heir.py model.py", "fuselab check model.py heir.py"),
        ("bench run level1", "swapped, for the problems come first: fuselab bench level1 run"),
        ("bench run attempts", "is not named like level1"),
        ("model.py check attempts", "swapped, for the command comes first: fuselab check model.py attempts"),
        ("compare threshold=0.2 a b", "swapped, for overrides come last: fuselab compare a b threshold=0.2"),
        ("check H=4 model.py attempts", "fuselab check model.py attempts H=4"),
        ("compare a threshold=0.2", "NEW is missing"),
        ("check model.py attempts h=64", "unknown key 'h'; did you mean 'H'?"),
        ("sweep variants=[EAGER]", "did you mean 'eager'?"),
    ],
    ids=lambda text: text[:40],
)
def test_a_slip_is_told_what_to_write(home, typed, told):
    before = set(home.rglob("*"))
    done = fuselab(home, *typed.split())
    assert done.returncode == 2
    assert told in done.stderr
    assert set(home.rglob("*")) == before


def test_a_slip_is_an_error_in_json_too(home):
    done = fuselab(home, "check", "model.py", "--json", "--precision", "bf16")
    assert "precision=bf16" in json.loads(done.stdout)["error"]
