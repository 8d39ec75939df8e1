"""What a library cannot run if its swiglu_oai was written for gpt-oss alone."""

from pytest_moeperf import Case


def why_not_gpt_oss(case: Case) -> str | None:
    """For a library that has gpt-oss's numbers built in, and its interleaved rows."""
    layer = case.description
    if layer.activation == "swiglu_oai" and (layer.alpha, layer.limit) != (1.702, 7):
        return "its swiglu_oai has a fixed alpha of 1.702 and a limit of 7"
    return why_not_interleaved(case)


def why_not_interleaved(case: Case) -> str | None:
    if case.description.activation == "swiglu_oai" and case.format == "fp8_block":
        return "its swiglu_oai interleaves gate and up, which mixes their blocks of scales"
    return None
