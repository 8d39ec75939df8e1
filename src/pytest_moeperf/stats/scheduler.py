"""The one scheduler. A rule says which jobs are to be interleaved, and a sampler does that."""

from dataclasses import replace
from typing import Protocol

from ..core.errors import Interrupted, OutOfTime
from .evidence import Evidence, Repetition
from .rules import Group, Rule


class Sampler(Protocol):
    def fits(self, group: Group) -> bool:
        """Whether these jobs can be loaded at once."""

    def repeat(self, group: Group) -> Repetition:
        """Interleave them in fresh processes. A job that fails is left out of the result. It may raise `OutOfTime`."""


def schedule(rule: Rule, sampler: Sampler, evidence: Evidence) -> Evidence:
    """Add repetitions until the rule wants no more. Each has as many of the wanted pairs as fit.

    A job that fails stops running. So does one that does not fit beside its partner, after it is timed alone.
    """
    evidence = replace(evidence, seconds=0)
    try:
        while wanted := rule.wanted(evidence):
            evidence = _after_one_more(wanted, sampler, evidence)
    except OutOfTime:
        return evidence
    except KeyboardInterrupt:
        raise Interrupted(evidence) from None
    return evidence


def _after_one_more(wanted: list[Group], sampler: Sampler, evidence: Evidence) -> Evidence:
    group = wanted[0]
    if len(group) > 1 and not sampler.fits(group):
        group = group[-1:]
        evidence = evidence.without(*group)
    else:
        for pair in wanted[1:]:
            if sampler.fits(larger := tuple(sorted({*group, *pair}))):
                group = larger
    latest = sampler.repeat(group)
    evidence = Evidence(evidence.running, (*evidence.repetitions, latest), evidence.seconds + latest.seconds)
    return evidence.without(*(job for job in group if job not in latest.turns))
