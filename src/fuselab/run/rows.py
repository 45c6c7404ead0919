"""Makes a variant's row from all that was found and measured of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuselab.formats.kernelbench.gpu_signs import want_of_a_gpu
from fuselab.measure.readings import Measurement, OwnKernels
from fuselab.spec.cases import Case
from fuselab.store.records import Footprint, Row, Timing, Work
from fuselab.variants import CandidateVariant, Variant, facts
from fuselab.verdicts import Status, fold, wording
from fuselab.verdicts.endings import Ending
from fuselab.verdicts.findings import Finding, GradientsNotJudged, SearchFailed, VerySlow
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
    own_kernels: OwnKernels = field(default_factory=OwnKernels)
    ran_short: bool = False  # a stage that does not decide the status ran out of memory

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

    @property
    def is_very_slow(self) -> bool:
        return bool(fold.first(VerySlow, self.findings))

    @property
    def may_have_lacked_room(self) -> bool:
        """True if it may come out otherwise with the device to itself."""
        endings = [one.because for one in self.findings if isinstance(one, SearchFailed | GradientsNotJudged)]
        ran_short = any(ending.status == "out_of_memory" or ending.machine_fault for ending in endings)
        return ran_short or self.ran_short or self.status in ("timeout", "out_of_memory") or self.machine_fault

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
            own_kernel=self.own_kernels.runs_any,
            own_kernel_share=self.own_kernels.share,
        )
