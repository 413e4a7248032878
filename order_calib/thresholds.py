"""Thresholds on calibrated probabilities that keep a promise.

Each assumes that its examples are exchangeable with those to be served, and that the calibrator was
not fitted on them.
"""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.arrays import rows_by_number, selected
from order_calib.data.description import Description, reads_rows
from order_calib.data.independence.examples import design_effect, examples_of
from order_calib.data.reader import Batch
from order_calib.metrics.scoring import Scored, score_all

# A server's log-odds may be this far from ours: on real files, ONNX's were up to 5e-5 away. So a
# probability p may be off by this times p (1 - p), which for a small p is that share of itself.
SERVING_ERROR = 2.0**-12
# Rounding to float32 can move a probability by this share of itself too.
_ROUNDING = 2.0**-21

ONE_LABEL_AT_A_TIME = (
    "A threshold takes one label a row. For multi-label rows, take one label at a time, as in "
    "logits[:, 0] and labels[:, 0]. For one-hot labels, pass their argmax."
)
_TOO_OFTEN_WRONG = "Even the most confident of them are wrong too often. Use a better classifier"
_TOO_ALIKE = "That is too few to show that the most confident are safe. Bring more examples"
_reads_rows = reads_rows(
    multilabel=ONE_LABEL_AT_A_TIME,
    sample_weight="A promise comes from counting rows, so bring rows like those to be served.",
)


class _Found(NamedTuple):
    threshold: float
    trouble: str = ""  # why the rows can promise nothing
    # For each row: whether the promise is about it, and whether it counts against the promise.
    counted: Any = None
    failed: Any = None


@_reads_rows
def for_coverage(
    logits: Any,
    labels: Any,
    coverage: float = 0.9,
    *,
    groups: Any = None,
    per_class: bool = False,
    **description: Any,
) -> Any:
    """A threshold `t` such that the classes with `probability >= t` hold the label at that rate.

    This is split conformal prediction. The rate is a mean over rows, and over draws of these rows.
    For one score a row, the two classes have the probabilities `1 - p` and `p`.

    Args:
        groups: Each row's independent example, as for `fit`.
        per_class: Keep the promise for the rows of each true class. The result is then a tensor
            with a threshold for each class, and not a float.

    The other keywords say how to read the rows, as in `fit`.

    >>> p = torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.6, 0.4], [0.8, 0.2]])
    >>> round(for_coverage(p.log(), [0, 1, 1, 0], 0.6), 3)
    0.7
    """
    _check_share("coverage", coverage)
    batch = Batch(Description(**description), logits, labels, None, groups)

    def search(rows: Scored, effect: float) -> _Found:
        least = _lowered(rows.nll.neg().exp())
        if batch.binary:  # 1 - p rounds as a number near 1 does
            least -= _ROUNDING * (rows.label == 0)
        # The example to be served counts too. Rounding keeps 0.9 * 100 from lying just over 90.
        missed = len(least) - math.ceil(round(coverage * (len(least) + effect), 9))
        if missed < 0:
            return _Found(
                0.0,
                f"{_counted(rows, effect)} cannot promise a coverage of {coverage}, so the "
                "threshold is 0, which every class passes. That takes "
                f"{math.ceil(round(coverage / (1 - coverage), 9))} rows or more.",
            )
        threshold = max(float(least.kthvalue(missed + 1, 0).values), 0.0)
        return _Found(threshold, counted=slice(None), failed=least < threshold)

    return _thresholds(batch, search, "label" if per_class else None)


@_reads_rows
def for_error(
    logits: Any,
    labels: Any,
    error: float = 0.05,
    *,
    confidence: float = 0.9,
    groups: Any = None,
    per_class: bool = False,
    **description: Any,
) -> Any:
    """A threshold `t` such that rows whose largest probability is `>= t` err at most at that rate.

    The promise holds with that confidence, over draws of these rows. If they can promise nothing,
    the result is `inf`, with a warning. For one score a row, the largest is `max(p, 1 - p)`.

    Args:
        groups: Each row's independent example, as for `fit`.
        per_class: Keep the promise for the rows of each predicted class. The result is then a
            tensor with a threshold for each class, and not a float.

    The other keywords say how to read the rows, as in `fit`.
    """
    _check_share("error", error)
    _check_share("confidence", confidence)
    batch = Batch(Description(**description), logits, labels, None, groups)
    fewest = math.ceil(math.log1p(-confidence) / math.log1p(-error))

    def search(rows: Scored, effect: float) -> _Found:
        if not len(rows.label):
            return _Found(math.inf, "No row is predicted as this class, so none is answered.")
        levels, answered, wrong = answers(rows)
        # As counts of independent rows, each rounded against the promise.
        right = ((answered - wrong) / effect).floor().long()
        wrong = (wrong / effect).ceil().long()
        last = None
        cause = f"That takes {fewest} right answers at the least. Bring more rows"
        if len(rows.label) >= fewest * effect:
            last = _last_passed(right + wrong, wrong, error, 1 - confidence)
            cause = _TOO_ALIKE if effect > 1 else _TOO_OFTEN_WRONG
        if last is not None:
            # Midway to the next level, and far enough above it that no server lets that pass.
            # Past the last level, the midpoint leaves the server's margin.
            under = torch.cat([levels, _lowered(_lowered(levels[-1:]))])[last + 1]
            threshold = float(max((levels[last] + under) / 2, under + _serving_error(under)))
            counted = rows.confidence.float() >= levels[last]
            return _Found(threshold, counted=counted, failed=rows.prediction != rows.label)
        return _Found(
            math.inf,
            f"{_counted(rows, effect)} cannot promise an error of at most {error}, so nothing is "
            f"answered. {cause}, or allow more error.",
        )

    return _thresholds(batch, search, "prediction" if per_class else None)


def _thresholds(batch: Batch, search: Callable[[Scored, float], _Found], by: str | None) -> Any:
    """One threshold for all rows, or one for each class in the field `by` of the scored rows.

    `search` is told how many rows count as one independent row.
    """
    rows = score_all(batch.judged())
    examples = examples_of(batch)
    parts: Any = [slice(None)]
    if by:
        parts = rows_by_number(getattr(rows, by)[:, 0], batch.num_classes)
    thresholds = []
    troubles = []
    for number, part in enumerate(parts):
        own = selected(rows, part)
        effect = 0.0
        measured = examples.shared
        # Rows may err together more at one threshold than at another, so each is measured anew.
        while measured > effect:
            effect = measured
            found = search(own, effect)
            if not found.trouble:
                lots = examples.numbers[part][found.counted]
                measured = _effect_in_groups(found.failed[found.counted, 0].double(), lots)
        thresholds.append(found.threshold)
        if found.trouble:
            troubles.append(f"Class {number}: {found.trouble}" if by else found.trouble)
    if troubles:
        more = f" Of the other classes, {len(troubles) - 1} fail too." if len(troubles) > 1 else ""
        warnings.warn(troubles[0] + more, stacklevel=4)
    return torch.tensor(thresholds, dtype=torch.float64, device="cpu") if by else thresholds[0]


def _effect_in_groups(failed: Tensor, groups: Tensor) -> float:
    """If all rows fare alike, nothing shows that a group tells more than one row does."""
    if failed.min() == failed.max():
        return float(groups.bincount().square().sum() / len(groups))
    return design_effect(failed - failed.mean(), groups)


def _counted(rows: Scored, effect: float) -> str:
    count = len(rows.label)
    worth = f", which count as {count / effect:.0f} independent ones," if effect > 1 else ""
    return f"These {count} rows{worth}"


def _serving_error(probability: Tensor) -> Tensor:
    return SERVING_ERROR * probability * (1 - probability)


def _lowered(probability: Tensor) -> Tensor:
    """The least that a server can make of it."""
    return probability * (1 - _ROUNDING) - _serving_error(probability)


def answers(rows: Scored) -> tuple[Tensor, Tensor, Tensor]:
    """Each confidence in falling order, with the rows that reach it and the wrong ones of those."""
    # Confidences that float32 cannot tell apart are a tie when they are served.
    levels, places = rows.confidence.float().neg().unique(return_inverse=True)
    weights = rows.claims.weight[:, 0]
    wrong = places.bincount(weights * (rows.prediction != rows.label)[:, 0]).cumsum(0)
    return -levels.double(), places.bincount(weights).cumsum(0), wrong


def _last_passed(answered: Tensor, wrong: Tensor, error: float, risk: float) -> int | None:
    """The last of these rising counts that is shown to err at most at that rate.

    They take exact binomial tests in order, as in Learn then Test (Angelopoulos et al., 2021). A
    sequence of tests starts at all of the rows, at half, at a quarter and so on. Each has an equal
    share of the risk, and one that reaches the next start hands its share on.
    """
    starts = [int(answered[-1])]
    # A start is of use only if that many right answers would pass at its share.
    while (1 - error) ** (starts[0] // 2) <= risk / (len(starts) + 1):
        starts.insert(0, starts[0] // 2)
    places = torch.searchsorted(answered, answered.new_tensor(starts)).tolist()
    chances = _chances_of_so_few(answered, wrong, error)
    level = 0.0
    last = None
    for first, end in itertools.pairwise([*places, len(answered)]):
        level += risk / len(starts)
        passed = int((chances[first:end] <= level).cumprod(0).sum())
        if passed:
            last = first + passed - 1
        if first + passed < end:
            level = 0.0
    return last


def _chances_of_so_few(answered: Tensor, wrong: Tensor, rate: float) -> Tensor:
    """The binomial distribution function at each pair of rising counts.

    It walks through them a row at a time, and each row changes the function by one term.
    """
    sizes, misses = (functional.pad(t, (1, 0)).diff() for t in (answered, wrong))
    trials = torch.arange(int(answered[-1]), device="cpu")
    errs = trials < (answered - sizes + misses).repeat_interleave(sizes)
    n = trials.double()
    k = errs.cumsum(0).double()
    ways = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
    terms = (ways + k * math.log(rate) + (n - k) * math.log1p(-rate)).exp()
    return functional.pad(terms * (errs.double() - rate), (1, 0), value=1).cumsum(0)[answered]


def _check_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, and it is {value!r}.")
