"""From collected rows to a calibrator: the temperature, the method, and the report."""

import dataclasses

import torch
from torch import Tensor

from order_calib.fitting.collect import Collected
from order_calib.fitting.family import Problem
from order_calib.fitting.folds import Folds
from order_calib.fitting.options import Options
from order_calib.fitting.outliers import without_outliers
from order_calib.fitting.reporting import with_grades, with_outcome
from order_calib.fitting.start import Choices, Start, with_bend, with_zeros_near
from order_calib.fitting.summary import Summary, kept_ranks, multiplicities
from order_calib.fitting.temperature import fit_temperature
from order_calib.independence import Examples, design_effect, find_examples
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.report import Report

_FOLDS, _ROWS_A_FOLD = 5, 10
# The paper takes fewer folds from so many classes.
_PAPERS_FEWER_FOLDS, _PAPERS_MANY_CLASSES = 3, 1000
# A row with less than this share of the mean weight must not decide the folds.
_NEGLIGIBLE = 1e-4
# A result is better than chance if its NLL is under this share of the best constant's.
_UNDER_CHANCE = 0.98
# A class that so many rows predict should have been a label at least once.
_PREDICTED_TO_MISS, _CLASSES_NAMED = 10, 10
_ONE_CLASS = "Every label is {}, so only a temperature was fitted. Fit on rows of every class."
_ONE_EXAMPLE = (
    "All rows come from one image or sequence, so the gain is known only for more of that one. Fit "
    "on several to learn what holds for others."
)


def calibrate(collected: Collected) -> tuple[Calibrator, str | None]:
    """The calibrator, and a warning if the rows are not fit to learn from."""
    options = collected.options
    summary, shape, doublings = collected.finish()
    notes, stand_in = [], None
    if len(summary) < collected.rows:
        notes.append(
            f"Fitted on a random sample of {len(summary)} of the {collected.rows} rows. "
            "max_rows sets its size."
        )
    if not (counted := summary.weights >= _NEGLIGIBLE * summary.weights.mean()).all():
        summary = summary[counted]
    if not options.probabilities:
        summary, stand_in, left_out = without_outliers(summary)
        notes += left_out

    examples = find_examples(summary.traits, collected.grouped_by)
    weights = _as_independent_rows(summary, examples)
    if examples.joined_by:
        notes.append(
            f"Rows belong together by {' and '.join(examples.joined_by)}, and count for "
            f"{float(weights.sum()):.0f} independent ones. Folds and errors go by example."
        )
    if collected.grouped_by and "runs of neighbours" in examples.joined_by:
        notes.append(_ONE_EXAMPLE)
    width = 2 if options.multilabel else shape.num_classes
    choices = Choices(
        *summary.choices(weights), multiplicities(kept_ranks(width, options.head), width)
    )
    slope, warning, hopeful = fit_temperature(*choices)
    if not warning and len(seen := summary.labels[summary.labels >= 0].unique()) == 1:
        warning, hopeful = _ONE_CLASS.format(int(seen)), False
    kind, start = options.family(shape.num_classes), Start(slope)
    if kind.adapts:
        if stand_in:  # which then costs one nat more than a label at its reach
            start = Start(slope, stand_in.reach, min(1 / (stand_in.depth * slope), 1))
        start = with_zeros_near(start, choices) if options.probabilities else start
        start = with_bend(start, choices) if hopeful and width > 2 else start
    generator = torch.Generator().manual_seed(options.seed)
    lone_scores = shape.binary or options.multilabel
    problem = Problem(
        summary,
        shape.num_classes,
        lone_scores,
        slope,
        2.0**-doublings,
        weights.float(),
        start,
        options,
        generator,
    )
    family = kind(problem)
    report = Report(
        options.method,
        "temperature",
        len(summary),
        shape.num_classes,
        1 / slope,
        examples=examples.total,
    )

    fitted, count = family.plain(), _fold_count(options, shape.num_classes)
    if not (family.learns and hopeful):
        report = with_grades(report, problem, family.view, family.viewed(family.start()))
    elif weights.sum() < _ROWS_A_FOLD * count * (1 - 1e-6) or examples.total < 2:
        notes.append(
            f"Too few rows for {count} folds of {_ROWS_A_FOLD} independent, equally weighted ones, "
            "so this is temperature scaling."
        )
        report = with_grades(report, problem, family.view, family.viewed(family.start()))
    else:
        folds = Folds(examples, weights, min(count, examples.total), generator)
        outcome = family.fit(folds)
        fitted, report = outcome.map, with_outcome(report, problem, folds, outcome)
        if warning and report.metrics["result"]["nll"] < _UNDER_CHANCE * _chance(summary):
            warning = None
        if not report.keeps_order:
            warning = warning or _unseen_classes(summary)

    report = dataclasses.replace(report, notes=(*filter(None, [warning]), *notes, *report.notes))
    reading = options.dim, shape.binary, bool(options.probabilities), bool(options.multilabel)
    calibrator = Calibrator(
        fitted, shape.num_classes, *reading, doublings, options.class_names, report
    )
    return calibrator.requires_grad_(False).eval(), warning


def _fold_count(options: Options, num_classes: int) -> int:
    fewer = options.protocol and num_classes >= _PAPERS_MANY_CLASSES
    return int(options.folds or (_PAPERS_FEWER_FOLDS if fewer else _FOLDS))


def _as_independent_rows(summary: Summary, examples: Examples) -> Tensor:
    """Weights that add up to the number of independent, equal rows that would tell as much."""
    weights = summary.weights / summary.weights.max()
    return (
        weights
        * weights.sum()
        / weights.square().sum()
        / design_effect(summary.traits, examples, weights)
    )


def _unseen_classes(summary: Summary) -> str | None:
    if summary.multilabel:
        return None
    predicted = summary.traits.prediction.bincount()
    often = (predicted >= _PREDICTED_TO_MISS).nonzero()[:, 0]
    unseen = often[~torch.isin(often, summary.labels)][:_CLASSES_NAMED].tolist()
    if not unseen:
        return None
    return (
        f"No label is in the classes {unseen}, which are often predicted, so the calibrator has "
        "learned to suppress them. If they do occur, fit on rows of them, or keep the predictions."
    )


def _chance(summary: Summary) -> float:
    """The NLL of the best constant."""
    shares = summary.labels[summary.labels >= 0].bincount().double()
    return float(torch.special.entr(shares / shares.sum()).sum())
