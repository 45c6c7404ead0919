"""The request of `fuselab sweep`: fuselab's own variants, for its built-in workloads or for users' models."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fuselab.formats.kernelbench import files, workloads
from fuselab.plan.request import Request, Selection, matching, refuse_problems
from fuselab.spec.config import Config
from fuselab.spec.errors import UsageError
from fuselab.spec.files import File
from fuselab.spec.methods import FOR_VARIANTS
from fuselab.spec.workloads import SweptModel, Workload
from fuselab.store.records import Manifest
from fuselab.variants import Variant, registry
from fuselab.verdicts import HALF_TYPES


def _choose(config: Config, workloads: Mapping[str, Workload], offered: Mapping[str, Variant]) -> Selection:
    """Applies `workloads=` and `variants=`.

    Globs may overlap, but a name that is listed again is a variant of its own, `name#2`: a measure of the noise.
    A glob leaves out the variants that are for other workloads, or for models of another type.
    """
    chosen = [workloads[name] for name in matching("workload", config.workloads, list(workloads))]
    offered = {name: variant.for_models_in(config.precision) for name, variant in offered.items()}
    listed = Counter(config.variants)
    variants = []
    for name in matching("variant", config.variants, list(offered)):
        has_a_use = config.precision in offered[name].model_types and any(map(offered[name].computes, chosen))
        if listed[name] or has_a_use:
            variants.append(offered[name])
            variants += [replace(offered[name], name=f"{name}#{copy}") for copy in range(2, listed[name] + 1)]
    named = frozenset(variant.name for variant in variants if listed[variant.declared_name])
    return Selection(workloads=tuple(chosen), built_in=tuple(variants), named=named)


def _none_computes(config: Config, selection: Selection) -> UsageError:
    names = " or ".join(workload.name for workload in selection.workloads)
    return UsageError(f"none of the variants {', '.join(config.variants)} computes {names} in {config.precision}")


def _refuse_keys_for_candidates(config: Config) -> None:
    is_set = {
        "mapping": bool(config.mapping),
        "probes": bool(config.probes),
        "strict": config.strict,
    }
    for key in is_set:
        if is_set[key]:
            raise UsageError(f"{key} is an override of `fuselab check` only, and of `fuselab bench`")


def _refuse_others_keys(config: Config) -> None:
    refuse_problems(config)
    if config.shrink:
        raise UsageError("shrink is an override of `fuselab check` and `fuselab bench` only")
    if config.precision == "tf32":
        raise UsageError(
            "precision=tf32: a sweep's models are in fp32, bf16 or fp16. For TF32, see eager_tf32 in a sweep in fp32"
        )


class Sweep(Request):
    """A sweep of the built-in workloads."""

    command = "sweep"
    method = FOR_VARIANTS

    @staticmethod
    def of_paths(paths: Sequence[str]) -> "Sweep":
        """Reads the models at those paths. Without any, it sweeps the built-in workloads."""
        return ModelSweep(files.read_models(paths)) if paths else Sweep()

    @classmethod
    def recorded_in(cls, manifest: Manifest) -> "Sweep":
        return cls.of_paths(manifest.models)

    @property
    def size_names(self) -> Sequence[str] | None:
        return None

    @property
    def splittable(self) -> Sequence[str]:
        return ("workloads", "variants", "batch", "in_features", "out_features", "shapes.cpu", "shapes.cuda")

    def select(self, config: Config, earlier: Manifest | None) -> Selection:
        _refuse_others_keys(config)
        offered = registry.swept()
        if config.backward is True or config.precision in HALF_TYPES:  # hand-written epilogues are fp32, forward only
            offered = {name: registry.for_users_models(variant) for name, variant in offered.items()}
        built_in = {name: replace(one, precision=config.precision) for name, one in workloads.BUILT_IN.items()}
        selection = _choose(config, built_in, offered)
        if not any(one.computes(workload) for one in selection.variants for workload in selection.workloads):
            raise _none_computes(config, selection)
        return selection

    def share(self, whole: Selection, config: Config) -> Selection:
        return self.select(config, None)


@dataclass(frozen=True)
class ModelSweep(Sweep):
    """A sweep of users' models."""

    models: tuple[File, ...]

    @property
    def size_names(self) -> Sequence[str]:
        return workloads.top_level_names(*(model.source for model in self.models))

    def select(self, config: Config, earlier: Manifest | None) -> Selection:
        _refuse_others_keys(config)
        _refuse_keys_for_candidates(config)
        settings = {"training": config.mode == "train", "own_sizes": config.own_sizes, "precision": config.precision}
        models = {file.stem: workloads.workload_of(SweptModel, file.stem, file, **settings) for file in self.models}
        selection = _choose(config, models, registry.swept_for_users_models())
        if not selection.variants:
            raise _none_computes(config, selection)
        return replace(
            selection,
            roles={f"model {model.name}": model.file for model in selection.workloads},
            models=tuple(model.file.path for model in selection.workloads),
        )
