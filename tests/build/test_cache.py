import os

import pytest

from fuselab.build import cache

MIB = 2**20


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache.cache_folder()


def built(folder, size, age):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.so").write_bytes(bytes(size))
    os.utime(folder / "kernel.so", (1e9 - age, 1e9 - age))
    return folder


def test_the_least_recently_used_builds_go_until_the_rest_fits_but_not_one_in_use(root):
    busy, oldest, older, recent = (built(cache.candidate_folder(str(age), "x"), MIB, age) for age in (9, 8, 7, 1))
    library, empty = built(root / "fuselab_cpu_standard", MIB, 99), built(cache.candidate_folder("plain", "x"), 0, 0)
    with cache.use(busy) as file:
        os.utime(file.fileno(), (0, 0))
        cache.trim(3 / 1024)
    assert [f.exists() for f in (busy, oldest, older, recent, library, empty)] == [
        True,
        False,
        False,
        True,
        True,
        False,
    ]


def test_compilers_caches_and_locks_go_only_when_the_last_command_ends(root):
    inductor, lock = built(root / "inductor", MIB, 1), cache.lock_file("log-0123.lock")
    with cache.in_use(0):
        lock.parent.mkdir()
        lock.touch()
        with cache.in_use(0):
            pass
        assert inductor.exists() and lock.exists()
    assert not inductor.exists() and not lock.exists()
