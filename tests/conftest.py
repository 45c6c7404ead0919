import os
import shutil

import pytest
import torch
from hypothesis import settings

from fuselab.build.cache import cache_folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.pop("MLFLOW_TRACKING_URI", None)  # no test may log to the user's own store
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
# Tests run side by side, and need timings all the same. Those in measure/test_contention.py unset this.
os.environ["FUSELAB_BUSY_MACHINE"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for mark in item.iter_markers("needs"):
        if not any(map(shutil.which, mark.args)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' or '.join(mark.args)}")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def threads():
    """Sets the number of CPU threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
