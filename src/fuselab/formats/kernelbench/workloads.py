"""Declares files as workloads and as candidates, without running them."""

import ast
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, TypeVar

from fuselab.spec.config import Config
from fuselab.spec.files import File, Source
from fuselab.spec.workloads import BuiltInWorkload, Workload
from fuselab.variants import CandidateVariant, StatedPair

W = TypeVar("W", bound=Workload)
SIZE_NAMES = {  # what KernelBench's files call a GEMM's three sizes, the likelier first
    "batch": ("batch_size", "batch"),
    "in_features": ("in_features", "input_size", "input_dim", "in_dim"),
    "out_features": ("out_features", "output_size", "output_dim", "out_dim", "hidden_size"),
}


def assigned_by(statement: ast.stmt) -> list[str]:
    """Lists the names that a statement assigns to, if it is an assignment."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def top_level_names(*sources: Source) -> tuple[str, ...]:
    """Lists the names that the files assign to at their top level, each once. An override may set any of them."""
    statements = (statement for source in sources for statement in ast.parse(source.text).body)
    return tuple(dict.fromkeys(name for statement in statements for name in assigned_by(statement)))


def _gemm_names(names: Sequence[str]) -> tuple[tuple[str, str], ...]:
    found = {size: [name for name in options if name in names] for size, options in SIZE_NAMES.items()}
    return tuple((size, own[0]) for size, own in found.items() if own)


def workload_of(kind: type[W], name: str, file: File, **fields: Any) -> W:
    """Declares a file as a workload of that kind, with the names of its sizes."""
    names = top_level_names(file.source)
    return kind(name=name, file=file, top_level_names=names, gemm_names=_gemm_names(names), **fields)


def candidate_of(config: Config, name: str, file: File, reference: str) -> CandidateVariant:
    """Declares a file as a candidate for the workload of that name."""
    mapping = []
    for entry in config.mapping:
        own, _, theirs = entry.partition(":")
        mapping.append(StatedPair(own, theirs.removesuffix(".T"), transposed=theirs.endswith(".T")))
    return CandidateVariant(
        name, "candidate", precision=config.precision, file=file, reference=reference, mapping=tuple(mapping)
    )


def _built_in(name: str, formula: str, *, batch_statistics: bool = False) -> BuiltInWorkload:
    path = files(f"{__package__}.builtin") / f"{name}.py"
    file = File(Source(str(path), path.read_text()))
    return workload_of(BuiltInWorkload, name, file, formula=formula, batch_statistics=batch_statistics)


_ALL = (
    _built_in("sigmoid_residual", "z = Linear(x); sigmoid(z) * 2 + z"),
    _built_in("scale_batchnorm", "BatchNorm1d(Linear(x) * scale)", batch_statistics=True),
)
BUILT_IN = {workload.name: workload for workload in _ALL}
