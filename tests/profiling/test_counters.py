import os

import made_up
from fuselab.profiling import counters


def test_counters_are_read_right_where_the_locale_has_a_decimal_comma(tmp_path, monkeypatch):
    ranges = "".join(f"<default domain>:{name}:" for name in ("sigmoid_residual", made_up.SHAPE, "eager"))
    script = f"""#!/bin/sh
        if [ "$LC_ALL" = C ]; then number=1234.5; else number=1.234,5; fi
        echo '"Kernel Name","Push/Pop_Range","gpu__time_duration.sum"'
        echo '"gemm","{ranges}","'$number'"'
    """
    (tmp_path / "ncu").write_text(script)
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    (kernel,) = counters.collect(["program"], [made_up.row("eager", 1)], made_up.GPU, 60)
    assert kernel.values == {"duration_ns": 1234.5}
