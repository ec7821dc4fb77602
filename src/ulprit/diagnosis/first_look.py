"""What can be said of a wrong result without running anything."""

from __future__ import annotations

import math

from ulprit.diagnosis.location import located
from ulprit.diagnosis.picture import draw
from ulprit.diagnosis.signature import describe_values
from ulprit.report.diagnosis import Diagnosis
from ulprit.verdicts import Kind, Problem


def looked_at(problem: Problem) -> Diagnosis:
    """What the failing call's own result shows."""
    measure = problem.measure
    if measure is None or not measure.wrong.any():
        return Diagnosis()
    is_value = not measure.is_property and problem.kind not in (Kind.MUTATED_INPUT, Kind.STRAY_WRITE)
    within = f"in {measure.name}: " * (measure.is_property or problem.kind is Kind.STRAY_WRITE)
    within = "in the test on small integers: " if problem.is_on_witness else within
    return Diagnosis(
        location=within + located(measure) if math.prod(measure.shape) > 1 else None,
        signature=describe_values(measure) if is_value and not problem.is_on_witness else None,
        picture=draw(measure),
    )
