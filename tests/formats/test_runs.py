from attempts import LINEAR
from fuselab.formats.kernelbench import runs


def test_an_empty_run_and_attempts_in_an_inner_folder_are_named(tmp_path):
    name, padded = "level_1_problem_1_sample_0_kernel.py", "level_01_problem_01_sample_0_kernel.py"
    for path in ("level1/1_a.py", f"a/{name}", f"a/{padded}", f"b/turn1/{name}"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(LINEAR.reference)
    suite = runs.read(str(tmp_path / "level1"), [str(tmp_path / run) for run in "ab"])
    assert [attempt.path.name for attempt in suite.attempts] == [name]
    assert [text.partition(":")[0] for text in suite.left_out] == [f"a/{padded}", "b/turn1", "b/"]
