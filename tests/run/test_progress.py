import re
import sys

from commands import eventually
from fuselab.run import progress
from made_up import row


def test_a_file_gets_whole_lines_while_the_work_goes_on_and_one_at_its_end(tmp_path, monkeypatch):
    log = tmp_path / "errors.log"
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0.01)
    with log.open("w") as file:
        monkeypatch.setattr(sys, "stderr", file)
        with progress.ProgressBar(2, lambda _: None) as bar:
            bar.add(row("eager", 1))
            bar.say("building 3/9")
            eventually(lambda: re.search(r"^1/2 rows, \d\d:\d\d  building 3/9$", log.read_text(), re.M), 10)
            bar.add(row("fused", 1))
    assert re.fullmatch(r"2/2 rows, \d\d:\d\d", log.read_text().splitlines()[-1])
    assert b"\r" not in log.read_bytes()


def test_many_quick_steps_do_not_fill_a_file(capsys):
    with progress.ProgressBar(100, lambda _: None) as bar:
        for step in range(100):
            bar.say(f"step {step}")
            bar.add(row("eager", 1))
    assert len(capsys.readouterr().err.splitlines()) == 1
