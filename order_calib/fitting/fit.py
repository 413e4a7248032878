"""The fit, from top to bottom: read, sample, start, method, shrink, report."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from order_calib.data.independence.examples import find_examples
from order_calib.data.independence.folds import Folds
from order_calib.data.names import checked_names
from order_calib.fitting import methods, processes, reporting, sample
from order_calib.fitting.bias import fit_bias, proportions
from order_calib.fitting.options import Options
from order_calib.fitting.outliers import without_outliers
from order_calib.fitting.problem import Problem
from order_calib.fitting.progress import with_progress
from order_calib.fitting.shrink import shrink
from order_calib.fitting.start import Start, adapted_start
from order_calib.fitting.temperature import fit_temperature
from order_calib.maps.calibrator import Calibrator
from order_calib.nn.layers import Hidden

_ONE_CLASS = "Every label is {}, so only a temperature was fitted. Fit on rows of every class."


def fit(
    logits: Any,
    labels: Any = None,
    *,
    method: str = "auto",
    keep_predictions: bool | None = None,
    multilabel: bool = False,
    dim: int = -1,
    ignore_index: int | None = -100,
    sample_weight: Any = None,
    groups: Any = None,
    probabilities: bool | None = None,
    class_names: Sequence[str] | None = None,
    max_rows: int | None = None,
    seed: int = 0,
    head: int | None = None,
    hidden: Hidden | None = None,
    protocol: str | None = None,
    penalty: float | None = None,
    folds: int | None = None,
    guard: bool = True,
    group: Any = None,
    progress: bool | None = None,
) -> Calibrator:
    """Fits a calibrator on rows that the classifier was not trained on.

    Args:
        logits: A tensor or an array, with classes along `dim`, or one logit a row. Without
            `labels`, an iterable of `(logits, labels)` batches, each of which may go on with its
            `sample_weight` (or None) and its `groups`; or what `Trainer.predict` returns.
        labels: One class number a row, or one of `class_names`.
        method: "auto" is a blend that suits any scores. "temperature", "diag", "oi" and "op" keep
            predictions too. The baselines "vector", "matrix", "dirichlet" and "unconstrained" can
            change them.
        keep_predictions: False also repairs a bias toward some classes. The default keeps the order
            inside each row. For one score a row it keeps the ranking of rows, and moves the point
            that maps to 0.5. True never moves it.
        multilabel: Whether each score has a label of its own, 0 or 1. Each then gets its own map.
        dim: The axis of classes.
        ignore_index: Rows with this label are left out.
        sample_weight: One non-negative weight a row. Only their ratios matter.
        groups: A name or a number for each row, equal for rows that are not independent. Without
            it, the first axis of a many-axis input, neighbours and equal rows are allowed for.
        probabilities: Whether the scores are probabilities. The calibrator then takes those too.
            The default means logits, and refuses scores that look like probabilities.
        class_names: One for each class, for the calibrator to keep.
        max_rows: With more rows, a random sample of this many is fitted, which keeps rare labels.
            The default is 100,000, or fewer where very wide rows must be kept whole.
        seed: Decides the folds, the sample and the first weights.
        head: Sort only this many classes when serving. The default is all, or 16 above 4096
            classes.
        hidden: Train the paper's network with these hidden widths, in place of the default map.
        protocol: "paper" to choose `hidden` from the paper's grid. It takes minutes.
        penalty: For "vector", "matrix" and "dirichlet". The default is chosen by cross-validation.
        folds: 5 by default, or 3 for the paper's protocol at 1000 classes or more.
        guard: Whether to shrink toward the start, as far as held-out folds call for.
        group: A `torch.distributed` group, whose ranks each bring rows and get the same calibrator.
        progress: Whether to show progress. The default is to show it on a terminal.

    >>> calibrator = fit(torch.tensor([[2.0, 0.0]] * 10), torch.tensor([0] * 9 + [1]))
    >>> calibrator.predict_proba(torch.tensor([[2.0, 0.0]]))
    tensor([[0.9000, 0.1000]])
    """
    given = locals()
    keywords = {field.name: given[field.name] for field in dataclasses.fields(Options)}
    rank = processes.rank_in(group)

    def read() -> sample.Sample:
        return sample.read(logits, labels, sample_weight, groups, Options(**keywords), rank)

    def fit_on_the_first_rank() -> tuple[Calibrator, str | None] | None:
        # Ranks with other processors or thread counts would round differently.
        if rank:
            return None
        while len(shards) > 1:
            shards[0].merge(shards.pop(1))
        # Both modes belong to this thread alone. A fit touches nothing that threads share.
        on_cpu = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
        with torch.autocast("cpu", enabled=False), on_cpu:
            return _calibrate(shards[0])

    with torch.inference_mode(False), torch.no_grad():
        shards = processes.everywhere(group, read)
        device = shards[rank].device
        result = processes.everywhere(group, fit_on_the_first_rank)[0]
        assert result is not None
        calibrator, warning = result
        calibrator.to(device)
    if warning:
        warnings.warn(warning, UserWarning, stacklevel=2)
    return calibrator


def _calibrate(rows: sample.Sample) -> tuple[Calibrator, str | None]:
    """The calibrator, and a warning if the rows are not fit to learn from."""
    options = rows.options
    summary, (num_classes, binary, _), doublings, notes = rows.finish()
    lone_scores, stand_in = binary or options.multilabel, None
    if not options.probabilities:
        summary, stand_in, left_out = without_outliers(summary)
        notes += left_out
    examples = find_examples(summary.traits, rows.grouped_by)
    notes += reporting.notes_on_examples(examples, rows.grouped_by)
    generator = torch.Generator().manual_seed(options.seed)
    folds = Folds(examples, options.fold_count(num_classes), generator)

    # The start
    choices = summary.choices(examples.worth)
    temperature = fit_temperature(choices)
    warning, can_improve = temperature.warning, temperature.can_improve
    if len(seen := summary.labels[summary.labels >= 0].unique()) == 1:
        warning, can_improve = warning or _ONE_CLASS.format(int(seen)), False
    start = Start(temperature.slope)
    if options.default_maps:
        least_top: float | None = 0.0 if lone_scores else float(summary.top.min())
        least_top = least_top if options.probabilities else None
        start = adapted_start(temperature, choices, stand_in, least_top)

    # The method, shrunk toward its start
    facts = num_classes, lone_scores, 2.0**-doublings, temperature.slope
    problem = Problem(options, summary, *facts, start, folds, generator)
    method = methods.choose(problem, can_improve)
    candidates = method.fit() if can_improve and folds.count > 1 else ()
    blend = shrink(method, with_progress(candidates, "Fitting", options.progress))
    fitted = method.build(blend.used)

    # The report, and what `adapt` will need
    view, width = method.view, 2 if lone_scores else num_classes
    bias = plain = fit_bias(view.forecast(blend.outputs), folds.weights, width)
    if bias.saving > 0 if fitted.keeps_order else not lone_scores:
        plain = fit_bias(view.forecast(view.scaled(1)), folds.weights, width)
    if can_improve:
        shown = bias if fitted.keeps_order else plain
        notes += reporting.notes_on_bias(
            shown, checked_names(options.class_names, num_classes), fitted.keeps_order
        )
    if temperature.is_flat and bias.beats_chance:
        warning = None
    notes = [warning, *notes] if warning else notes
    calibrator = Calibrator(
        fitted,
        num_classes,
        options.dim,
        binary,
        bool(options.probabilities),
        options.multilabel,
        doublings,
        options.class_names,
        reporting.write_report(method, blend, fitted.keeps_order, examples, notes),
        proportions(problem, bias, plain),
        None if options.probabilities is False else rows.resemblance.alike / rows.resemblance.rows,
    )
    return calibrator.requires_grad_(False).eval(), warning
