"""One file for each method, and the choice among them."""

from order_calib.fitting.method import Method
from order_calib.fitting.methods import curves, diagonal, linear, networks, slopes
from order_calib.fitting.problem import Problem
from order_calib.fitting.segments import Segments


def choose(problem: Problem) -> Method:
    options = problem.options
    name = options.method
    if options.default_maps and problem.is_two_sided:
        moves_zero = options.keep_predictions is False
        if options.keep_predictions is None:
            moves_zero = problem.lone_scores and name == "auto"
        return curves.CurvesMethod(problem, moves_zero and not problem.has_one_class)
    if options.default_maps:
        treats_alike = problem.has_class_stage or problem.has_one_class
        return slopes.RankSlopesMethod(problem, "oi" if treats_alike else name)
    if name == "temperature" and problem.is_two_sided:
        return curves.StraightMethod(problem)
    if name == "temperature":
        return Method(problem, Segments.cut(problem))
    if name == "diag":
        return diagonal.DiagonalMethod(problem)
    if name in ("oi", "op"):
        return networks.SortedNetworks(problem)
    if name == "unconstrained":
        return networks.Perceptrons(problem)
    return linear.AffineMethod(problem)
