import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_prints_a_ratio_for_every_row_and_mode():
    program = Path(__file__).parents[2] / "benchmarks/drop_in.py"
    small = ["--only", "data", "random", "--data-shape", "32", "64", "48", "--shapes", "2", "--device", "cpu"]
    printed = subprocess.check_output([sys.executable, program, *small], text=True)
    rows = [line for line in printed.splitlines() if re.search(r"\| \d+\.\d\dx", line)]
    assert len(rows) == 13 + 2 + 2 and all(len(re.findall(r"\d\.\d\dx", row)) >= 2 for row in rows)
