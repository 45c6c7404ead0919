"""A sandbox's first task: it settles in its folders, and gives up every right that its candidate does not need."""

import contextlib
import functools
import os
import site
from pathlib import Path

import fuselab
from fuselab.build import cache, extensions
from fuselab.formats.kernelbench.helpers import helpers_of, own_helpers
from fuselab.runtime.sandbox import Place, Terms, confining, rights
from fuselab.runtime.sandbox.rights import Rights
from fuselab.spec.cases import Case
from fuselab.tasks import state
from fuselab.variants import CandidateVariant

granted: Rights | None = None  # to this process's candidate, if it is confined
_use_until_exit = functools.cache(cache.use)


def _own_files(case: Case, variant: CandidateVariant) -> list[Path]:
    """Lists the candidate's file and the reference's, with those that they use."""
    candidate, reference = variant.file, case.workload.file
    files = [Path(path) for file in (candidate, reference) for path in (file.source.path, *file.data)]
    if candidate.helpers:
        files += own_helpers(Path(candidate.source.path), candidate.source.text)
    if reference.helpers:
        files += helpers_of(Path(reference.source.path), reference.source.text)
    return files


def _rights(case: Case, variant: CandidateVariant, place: Place, terms: Terms, libraries: list[Path]) -> Rights:
    package = Path(fuselab.__file__).parent
    files = (variant.file, case.workload.file)
    private = [*terms.private, str(Path(variant.file.source.path).parent)]
    read_only = [package, *filter(Path.is_symlink, package.iterdir()), place.headers, *libraries]
    return Rights(
        readable=(
            *rights.shared_folders(os.environ, private),
            *map(str, [*read_only, *_own_files(case, variant)]),
            *terms.readable,
        ),
        listable=tuple(str(Path(file.source.path).parent) for file in files if file.helpers),
        writable=(str(place.build), str(place.temporary)),
        devices=rights.devices(on_gpu=case.on_gpu),
        most_file_bytes=terms.disk_bytes,
    )


def _use_own_caches(place: Place, libraries: list[Path]) -> None:
    """Points every cache into the candidate's own folders. fuselab's built libraries are linked in, to be read."""
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(place.temporary),
        TMPDIR=str(place.temporary),
        XDG_CACHE_HOME=str(place.build / "cache"),
        TORCHINDUCTOR_CACHE_DIR=str(place.build / "cache/inductor"),
        TRITON_CACHE_DIR=str(place.build / "cache/triton"),
        CUDA_CACHE_PATH=str(place.build / "cache/cuda"),
        TORCHINDUCTOR_COMPILE_THREADS="1",  # its pool of compilers needs /dev/shm, which all processes share
    )
    cache.cache_folder().mkdir(parents=True, exist_ok=True)
    for library in libraries:
        with contextlib.suppress(FileExistsError):
            (cache.cache_folder() / library.name).symlink_to(library)


def enter(case: Case, variant: CandidateVariant, place: Place, *, starts_a_tool: bool = False) -> None:
    """Prepares this process for the candidate, and confines it if there are terms.

    One that `starts_a_tool` runs no candidate itself. The program under the tool must confine itself to the rights
    that are `granted`.
    """
    global granted
    _use_until_exit(place.build.parent)
    place.build.mkdir(exist_ok=True)
    place.headers.mkdir(parents=True, exist_ok=True)
    if place.terms:
        libraries = [built.parent for built in cache.cache_folder().glob("fuselab_*/built")]
        granted = _rights(case, variant, place, place.terms, libraries)
        assert len(list(Path("/proc/self/task").iterdir())) == 1, "another thread would stay free"
        confine = confining.confine_for_a_tool if starts_a_tool else confining.confine
        confine(granted)
        _use_own_caches(place, libraries)  # only now, since the candidate may have left links in its folder
    extensions.settle_in(place.build)
    extensions.prefer_headers(place.headers)
    state.set_up()
