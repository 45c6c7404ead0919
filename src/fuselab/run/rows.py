"""Makes a variant's row from all that was found and measured of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuselab.formats.kernelbench.gpu_signs import want_of_a_gpu
from fuselab.measure.readings import Measurement
from fuselab.spec.cases import Case
from fuselab.store.records import Footprint, Row, Timing, Work
from fuselab.variants import CandidateVariant, Variant, facts
from fuselab.verdicts import Status, fold, wording
from fuselab.verdicts.endings import Ending
from fuselab.verdicts.findings import Finding
from fuselab.verdicts.remarks import Doubt


def _timing(measured: Measurement) -> Timing:
    return Timing(
        samples_ms=measured.samples_ms,
        calls_a_sample=measured.calls_a_sample,
        baseline_ms=measured.baseline_ms,
        launch_ms=measured.launch_ms,
        clock_mhz=measured.clock_mhz,
        throttled=measured.throttled,
        sustained=measured.sustained,
        three_fp16_gemms=measured.three_fp16_gemms,
        disturbed=wording.of_disturbance(measured.disturbance) if measured.disturbance else "",
        notes=tuple(wording.of_remark(remark) for remark in measured.remarks if not isinstance(remark, Doubt)),
        doubts=tuple(wording.of_remark(remark) for remark in measured.remarks if isinstance(remark, Doubt)),
    )


@dataclass
class Dossier:
    """What the stages have found and measured of one variant in one case so far. Each stage adds to it."""

    case: Case
    variant: Variant
    findings: list[Finding] = field(default_factory=list)
    measurement: Measurement | None = None
    footprint: Footprint | None = None
    own_kernel: bool | None = None

    def _that_count(self) -> Sequence[Finding]:
        """The findings, unless all that they show is that a candidate for a GPU was run without one."""
        if isinstance(self.variant, CandidateVariant) and not self.case.on_gpu:
            want = want_of_a_gpu(self.variant.file.source, self.findings)
            return [want] if want else self.findings
        return self.findings

    @property
    def status(self) -> Status:
        return fold.status_of(self._that_count())

    @property
    def machine_fault(self) -> bool:
        ending = fold.last(Ending, self._that_count())
        return bool(ending and ending.machine_fault)

    def row(self) -> Row:
        case, variant = self.case, self.variant
        return Row(
            workload=case.workload.name,
            shape=case.shape,
            variant=variant.name,
            family=variant.family,
            precision=variant.precision,
            device=case.device,
            backward=case.backward,
            verdict=fold.verdict_of(self._that_count()),
            work=facts.work_of(variant, case) if case.method.explains_speed else Work(),
            timing=_timing(self.measurement) if self.measurement else None,
            footprint=self.footprint,
            own_kernel=self.own_kernel,
        )
