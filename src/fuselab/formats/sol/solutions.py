"""Reads a solution and declares it as a candidate, without running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fuselab.formats.sol import schema, toolchain
from fuselab.formats.sol.needs import Needs
from fuselab.formats.sol.reading import MAX_BYTES, Broken, checksum_of, is_within, json_of, text_of, validated
from fuselab.spec.files import File, Source
from fuselab.text import printable
from fuselab.variants import CandidateVariant

# Each line of a source is a line here, so what looks for words in a candidate's text finds them.
TEXT = """\
from fuselab.formats.sol import building

SPEC = {spec!r}
SOURCES = {{
{sources}}}
ModelNew = building.{call}
"""


@dataclass(frozen=True, kw_only=True)
class SolutionVariant(CandidateVariant):
    """A solution. Its file has the path of its JSON, and a text that was generated from that."""

    needs: Needs


class Read(NamedTuple):
    """A solution's file, which may have a flaw."""

    file: File
    needs: Needs
    name: str  # its own; empty if it has a flaw


def definition_named_in(path: Path) -> str:
    """Reads which definition a solution is for. It raises Broken if the file does not say."""
    return validated(schema.Addressed, json_of(text_of(path))).definition


def _sources(solution: schema.Solution, folder: Path) -> dict[str, str]:
    """Gives the text of each source by its path. One without content is read from the solution's own folder."""
    found = {}
    for place, source in enumerate(solution.sources):
        beside = folder / source.path
        try:
            if source.content is not None and (source.content or not beside.exists()):
                found[source.path] = source.content.removeprefix("\ufeff").replace("\r\n", "\n")
            elif is_within(beside, folder):
                found[source.path] = text_of(beside)
            else:
                raise Broken("is a link that leaves the solution's folder")
        except (Broken, OSError) as flaw:
            raise Broken(
                f"breaks the schema at sources.{place}.content: it has none, and {source.path} {flaw}"
            ) from None
        if sum(map(len, found.values())) > MAX_BYTES:
            raise Broken(f"has sources that together pass the limit of {MAX_BYTES // 2**20} MiB")
    return found


def _text(spec: schema.Spec, sources: Mapping[str, str], includes: Sequence[str]) -> str:
    entries = []
    for path, text in sources.items():
        lines = "".join(f"        {line!r}\n" for line in text.splitlines(keepends=True) or [""])
        entries.append(f"    {path!r}: (\n{lines}    ),\n")
    call = f"cpp_extension(SPEC, SOURCES, {list(includes)!r})" if spec.is_compiled else "python_module(SPEC, SOURCES)"
    return TEXT.format(spec=spec.model_dump_json(), sources="".join(entries), call=call)


def read(path: Path) -> Read:
    """Reads a solution. One that breaks the schema is returned with the field in its flaw."""
    try:
        solution = validated(schema.Solution, json_of(text_of(path)))
        sources = _sources(solution, path.parent)
    except Broken as flaw:
        file = File(Source(str(path), ""), f"{printable(path.name)} {flaw}", checksum=checksum_of(str(flaw)))
        return Read(file, Needs(), "")
    spec = solution.spec
    includes = [
        str(folder) for library in toolchain.libraries_of(spec) for folder in toolchain.include_folders(library)
    ]
    checksum = checksum_of(solution.definition, spec.model_dump_json(), repr(sources))
    file = File(Source(str(path), _text(spec, sources, includes)), checksum=checksum, data=tuple(includes))
    return Read(file, Needs.of(spec, sources), solution.name)
