"""Which rows are one independent example. docs/fitting.md gives the rules."""

from order_calib.independence.examples import Examples, examples_of, find_examples
from order_calib.independence.traits import Traits

__all__ = ["Examples", "Traits", "examples_of", "find_examples"]
