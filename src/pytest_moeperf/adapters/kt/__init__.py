"""KTransformers' kt-kernel: a layer adapter for every MoE class, and an export adapter for those that have one."""

from pytest_moeperf import Needs

from .classes import CLASSES, KtClass
from .llamafile import Llamafile
from .moe import CLAMPING_FORMATS, CLAMPS, Kt, KtExport, KtLayer


def _kernel(kt_class: KtClass, base: type[Kt]) -> object:
    amx = kt_class.name.startswith("AMX")
    extras: list[str] = []
    if kt_class.format in CLAMPING_FORMATS:
        extras += CLAMPS
    if kt_class.short_blocks:
        extras.append("short_blocks")
    return base, {
        "kt_class": kt_class,
        "name": f"kt.{kt_class.name}",
        "formats": (kt_class.format,),
        "runtime": kt_class.runtime,
        "served": kt_class.method is not None,
        "groups": kt_class.groups,
        "features": (*base.features, *(extras if base is KtLayer else ())),
        "hardware": Needs("amx", fallback="avx512bw") if amx else None,
        "cpu_flags": () if amx else ("avx2", "avx_vnni") if "VNNI" in kt_class.name else ("avx2",),
    }


KERNELS = [_kernel(kt_class, KtLayer) for kt_class in CLASSES]
KERNELS += [*(_kernel(kt_class, KtExport) for kt_class in CLASSES if kt_class.exports), Llamafile]
