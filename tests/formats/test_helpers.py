from fuselab.formats.kernelbench.helpers import helpers_of


def test_imports_sources_and_headers_are_followed_and_nothing_else(tmp_path):
    files = {
        "ops/__init__.py": "from . import fused",
        "ops/fused.py": "import torch, tiles\nload(sources=[f'{HERE}/gemm.cu'])",
        "ops/gemm.cu": '#include "common.cuh"',
        "ops/common.cuh": "",
        "tiles.py": "import ops, mine",
        "unused.py": "",
        "mine.py": "def forward():\n    import ops  # unused\n",
    }
    (tmp_path / "ops").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = {str(path.relative_to(tmp_path)) for path in helpers_of(tmp_path / "mine.py", files["mine.py"])}
    assert found == files.keys() - {"unused.py", "mine.py"}
