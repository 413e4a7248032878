"""The fit, from top to bottom: read, sample, start, method, shrink, class bias, report."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from order_calib.data.independence.examples import find_examples
from order_calib.data.independence.folds import Folds
from order_calib.fitting import methods, processes, reporting
from order_calib.fitting.bias import fit_biases, proportions
from order_calib.fitting.methods import class_stage
from order_calib.fitting.options import Options
from order_calib.fitting.outliers import without_outliers
from order_calib.fitting.problem import Problem
from order_calib.fitting.sample import Sample, read
from order_calib.fitting.shrink import fit_and_shrink
from order_calib.fitting.start import fit_start
from order_calib.fitting.summary import kept_ranks, multiplicities
from order_calib.fitting.temperature import fit_temperature
from order_calib.maps.calibrator import Calibrator
from order_calib.nn.layers import Hidden

_ONE_CLASS = (
    "Every label is {}, so nothing was learned that tells one class from another. Unless a score's "
    "place means nothing, as in retrieval, fit on rows of every class."
)
_NOT_FINITE = (
    "The fit overflowed float32. Scale the scores and any weights to sizes nearer to 1, and fit "
    "again."
)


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
    class_names: Sequence[Any] | None = None,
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
            `sample_weight` (or None) and its `groups`; or what `Trainer.predict` returns. A list
            of rows that differ in length is padded with masks.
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
            The default means logits, and refuses scores that all lie from 0 to 1.
        class_names: One for each class, which the calibrator keeps as text. If they are numbers,
            each label must be one of them.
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

    def read_own_rows() -> Sample:
        return read(logits, labels, sample_weight, groups, Options(**keywords), rank)

    def fit_on_the_first_rank() -> Any:
        # Ranks with other processors or thread counts would round differently.
        if rank:
            return None
        while len(samples) > 1:
            samples[0].merge(samples.pop(1))
        # Both modes belong to this thread alone. A fit touches nothing that threads share.
        on_cpu = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
        with torch.autocast("cpu", enabled=False), on_cpu:
            return _calibrate(samples[0])

    with torch.inference_mode(False), torch.no_grad():
        samples = processes.everywhere(group, read_own_rows)
        device = samples[rank].device
        calibrator, warning = processes.everywhere(group, fit_on_the_first_rank)[0]
        calibrator.to(device).requires_grad_(False).eval()
    if warning:
        warnings.warn(warning, UserWarning, stacklevel=2)
    return calibrator


def _calibrate(sample: Sample) -> tuple[Calibrator, str | None]:
    """The calibrator, and a warning if the rows are not fit to learn from."""
    # The sample, and its folds
    options = sample.options
    notes = sample.notes
    summary, doublings = sample.finish()
    num_classes, binary, _ = sample.layout
    counts = multiplicities(kept_ranks(num_classes, options.head), num_classes)
    stand_in = None
    if not options.probabilities:
        summary, stand_in = without_outliers(summary, counts, notes)
    examples = find_examples(summary.traits, sample.grouped_by)
    notes += reporting.notes_on_examples(examples, sample.grouped_by)
    generator = torch.Generator().manual_seed(options.seed)
    folds = Folds(examples, options.fold_count(num_classes), generator)

    # The start
    choices = summary.choices(examples.worth, counts)
    scaling = fit_temperature(choices)
    seen = summary.labels[summary.labels >= 0].unique()
    has_one_class = len(seen) == 1
    if has_one_class:
        # A map that can see a class's place would learn that the label is always there.
        can_improve = scaling.can_improve and not options.sees_places(num_classes)
        cause = scaling.warning or _ONE_CLASS.format(int(seen))
        scaling = scaling._replace(warning=cause, can_improve=can_improve)
    lone_scores = sample.resemblance.lone
    least_top = 0.0 if lone_scores else float(summary.top.min())
    problem = Problem(
        options,
        summary,
        num_classes,
        lone_scores,
        shrinkage=2.0**-doublings,
        slope=scaling.slope,
        start=fit_start(options, choices, scaling, stand_in, least_top),
        can_learn=scaling.can_improve and folds.count > 1,
        has_one_class=has_one_class,
        folds=folds,
        generator=generator,
    )

    # The method, shrunk toward its start
    method = methods.choose(problem)
    mixture = fit_and_shrink(method)
    if problem.has_class_stage:
        method = class_stage.after(method, mixture)
        mixture = fit_and_shrink(method)
    fitted = method.build(mixture.used)

    # The bias toward each class that is left. `adapt` needs it, and the report tells of it
    of_map, of_temperature = fit_biases(method, mixture.outputs, fitted.keeps_order)
    calibrator = Calibrator(
        fitted,
        num_classes,
        options.dim,
        binary,
        bool(options.probabilities),
        options.multilabel,
        doublings,
        options.class_names,
        proportions=proportions(problem, of_map, of_temperature),
        lookalike_share=None if options.probabilities is False else sample.resemblance.share,
    )

    if not all(t.isfinite().all() for t in calibrator.state_dict().values()):
        raise ValueError(_NOT_FINITE)

    # The report
    if scaling.can_improve and not has_one_class:
        bias = of_map if fitted.keeps_order else of_temperature
        notes += reporting.notes_on_bias(bias, calibrator.class_names, fitted.keeps_order)
    warning = None if scaling.is_flat and of_map.beats_chance else scaling.warning
    if warning:
        notes.insert(0, warning)
    calibrator.report = reporting.write_report(method, mixture, fitted.keeps_order, examples, notes)
    return calibrator, warning
