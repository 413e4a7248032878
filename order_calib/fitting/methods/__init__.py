"""One file for each method, and the choice among them."""

from collections.abc import Callable

from order_calib.fitting.method import Method
from order_calib.fitting.methods import class_stage, curves, diagonal, linear, networks, slopes
from order_calib.fitting.problem import Problem

# Those that are the same whatever the scores are.
_PAPERS: dict[str, Callable[[Problem], Method]] = {
    "temperature": slopes.TemperatureMethod,
    "diag": diagonal.DiagonalMethod,
    "oi": networks.SortedNetworks,
    "op": networks.SortedNetworks,
    "vector": linear.AffineMethod,
    "matrix": linear.AffineMethod,
    "dirichlet": linear.AffineMethod,
    "unconstrained": networks.Perceptrons,
}


def choose(problem: Problem, can_improve: bool) -> Method:
    options, keep = problem.options, problem.options.keep_predictions
    two_sided = problem.lone_scores or problem.num_classes == 2
    if options.method == "temperature" and two_sided:
        return curves.StraightMethod(problem)
    if not options.default_maps:
        return _PAPERS[options.method](problem)
    if two_sided:
        free = options.method == "auto" and (problem.lone_scores if keep is None else not keep)
        has_both = bool((problem.summary.labels == 0).any() & (problem.summary.labels == 1).any())
        return curves.CurvesMethod(problem, moves_zero=free and has_both)
    if keep is False and can_improve and problem.folds.count > 1:
        return class_stage.after_the_better_map(problem)
    return slopes.RankSlopesMethod(problem, options.method)
