import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from order_calib.fitting import collect, processes
from order_calib.fitting.options import Options
from order_calib.fitting.steps import calibrate
from order_calib.maps.calibrator import Calibrator
from order_calib.nn.layers import Hidden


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
            `sample_weight` (or None) and its `groups`.
        labels: One class number a row.
        method: "auto" is a blend that suits any scores. "temperature", "diag", "oi" and "op" keep
            predictions too. The baselines "vector", "matrix", "dirichlet" and "unconstrained" can
            change them.
        keep_predictions: False also repairs a bias toward some classes. The default keeps the order
            inside each row. For one score a row it keeps the ranking of rows, and moves the point
            that maps to 0.5 only for a clear gain. True never moves it.
        multilabel: Whether each score has a label of its own, 0 or 1. Each then gets its own map.
        dim: The axis of classes.
        ignore_index: Rows with this label are left out.
        sample_weight: One non-negative weight a row. Only their ratios matter.
        groups: A name or a number for each row, equal for rows that are not independent. Without
            it, the first axis of a many-axis input, runs of neighbours and copies are recognised.
        probabilities: Whether the scores are probabilities. The calibrator then takes those too.
            The default means logits, and refuses scores that look like probabilities.
        class_names: One for each class, for the calibrator to keep.
        max_rows: With more rows, a random sample of this many is fitted. The default is 100,000,
            or fewer where very wide rows must be kept whole.
        seed: Decides the folds, the sample and the first weights.
        head: Sort only this many classes when serving. The default is all, or 16 above 4096
            classes.
        hidden: Train the paper's network with these hidden widths, in place of the default map.
        protocol: "paper" to choose `hidden` from the paper's grid. It takes minutes.
        penalty: For "vector", "matrix" and "dirichlet". The default is chosen by cross-validation.
        folds: 5 by default, or 3 for the paper's protocol at 1000 classes or more.
        guard: Whether to shrink toward temperature scaling, as far as held-out folds call for.
        group: A `torch.distributed` group, whose ranks each bring rows and get the same calibrator.
        progress: Whether to show progress. The default is to show it on a terminal.

    >>> calibrator = fit(torch.tensor([[2.0, 0.0]] * 10), torch.tensor([0] * 9 + [1]))
    >>> calibrator.predict_proba(torch.tensor([[2.0, 0.0]]))
    tensor([[0.9000, 0.1000]])
    """
    rank, device = processes.rank_in(group), None

    def read() -> collect.Collected:
        nonlocal device
        options = Options(
            method=method,
            keep_predictions=keep_predictions,
            multilabel=bool(multilabel),
            dim=dim,
            ignore_index=ignore_index,
            probabilities=probabilities,
            class_names=class_names,
            max_rows=max_rows,
            seed=seed,
            head=head,
            hidden=hidden,
            protocol=protocol,
            penalty=penalty,
            folds=folds,
            guard=guard,
            progress=progress,
        )
        if labels is None and (
            sample_weight is not None
            or groups is not None
            or isinstance(logits, Tensor | np.ndarray)
        ):
            raise TypeError(
                "fit needs labels, unless it is given batches, which bring their own labels, "
                "weights and groups."
            )
        source = logits if labels is None else [(logits, labels, sample_weight, groups)]
        found, device = collect.read(source, options, rank)
        return found

    def fit_on_the_first_rank() -> tuple[Calibrator, str | None] | None:
        # Ranks with other processors or thread counts would round differently.
        if rank:
            return None
        while len(shards) > 1:
            shards[0].merge(shards.pop(1))
        with _on_the_cpu():
            return calibrate(shards[0])

    with torch.inference_mode(False), torch.no_grad():
        shards = processes.everywhere(group, read)
        result = processes.everywhere(group, fit_on_the_first_rank)[0]
        assert result is not None
        calibrator, warning = result
        calibrator.to(device)
    if warning:
        warnings.warn(warning, UserWarning, stacklevel=2)
    return calibrator


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Both modes belong to this thread alone. A fit touches nothing that threads share."""
    elsewhere = not torch.empty(0).is_cpu
    with (
        torch.autocast("cpu", enabled=False),
        torch.device("cpu") if elsewhere else contextlib.nullcontext(),
    ):
        yield
