import gc
import os
import shutil
import sys

import pytest
import torch
from hypothesis import settings

from fuselab.build.cache import cache_folder
from fuselab.cli import OBJECTS_A_COLLECTION

gc.set_threshold(OBJECTS_A_COLLECTION)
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


@pytest.fixture(scope="session", autouse=True)
def one_set_up_of_mlflow(tmp_path_factory):
    """Copies the tables of each new store in this process from the first, since MLflow's migrations take seconds."""
    store = sys.modules.get("fuselab.tracking.store")
    first = tmp_path_factory.mktemp("store") / "empty.db"

    def copy_or_make(engine):
        if first.exists():
            shutil.copy(first, engine.url.database)
        else:
            make(engine)
            shutil.copy(engine.url.database, first)

    with pytest.MonkeyPatch.context() as patch:
        if store:  # the tests of commands import it
            make = store._initialize_tables
            patch.setattr(store, "_initialize_tables", copy_or_make)
        yield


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
