"""Which rows are one independent example. docs/fitting.md gives the rules."""

from order_calib.independence.examples import Examples, design_effect, examples_of, find_examples
from order_calib.independence.student import student_95
from order_calib.independence.traits import Traits, scrambled

__all__ = [
    "Examples",
    "Traits",
    "design_effect",
    "examples_of",
    "find_examples",
    "scrambled",
    "student_95",
]
