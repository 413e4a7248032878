"""Thresholds on calibrated probabilities that keep a promise.

Each assumes that its rows are exchangeable with those to be served, and that the calibrator was not
fitted on them.
"""

import itertools
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from order_calib.data.description import Description, reads_rows
from order_calib.data.reader import Batch
from order_calib.metrics import scoring

# A server's float32 probability may be this share of itself under ours, and must still pass.
_ROUNDING = 2.0**-21
ONE_LABEL_AT_A_TIME = (
    "A threshold takes one label a row. For multi-label rows, take one label at a time, as in "
    "logits[:, 0] and labels[:, 0]. For one-hot labels, pass their argmax."
)
_reads_rows = reads_rows(
    multilabel=ONE_LABEL_AT_A_TIME,
    sample_weight="A promise comes from counting rows, so bring rows like those to be served.",
)


class Answers(NamedTuple):
    """For each threshold that answers more rows than the last, in falling order."""

    thresholds: Tensor
    answered: Tensor
    wrong: Tensor


@_reads_rows
def for_coverage(
    logits: Any,
    labels: Any,
    coverage: float = 0.9,
    **description: Any,
) -> float:
    """A threshold `t` such that the classes with `probability >= t` hold the label at that rate.

    This is split conformal prediction. The rate is a mean over rows, and over draws of these rows.
    For one score a row, the two classes have the probabilities `1 - p` and `p`. The keywords are
    those of the metrics.

    >>> p = torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.6, 0.4], [0.8, 0.2]])
    >>> round(for_coverage(p.log(), [0, 1, 1, 0], 0.6), 3)
    0.7
    """
    _check_share("coverage", coverage)
    batch = Batch(Description(**description), logits, labels).judged()
    losses = scoring.score_all(batch).nll[:, 0]
    # Rounding keeps 0.9 * 100 from lying just over 90.
    covered = math.ceil(round(coverage * (len(losses) + 1), 9))
    if covered > len(losses):
        warnings.warn(
            f"{len(losses)} rows cannot promise a coverage of {coverage}, so every set holds every "
            f"class. That takes {math.ceil(round(coverage / (1 - coverage), 9))} rows or more.",
            stacklevel=3,
        )
        return 0.0
    least = math.exp(-float(losses.kthvalue(max(covered, 1)).values))
    # 1 - p rounds as a number near 1 does.
    return max(least - _ROUNDING * (1 if batch.binary else least), 0.0)


@_reads_rows
def for_error(
    logits: Any,
    labels: Any,
    error: float = 0.05,
    *,
    confidence: float = 0.9,
    **description: Any,
) -> float:
    """A threshold `t` such that rows whose largest probability is `>= t` err at most at that rate.

    The promise holds with that confidence, over draws of these rows. If they can promise nothing,
    the result is `inf`, with a warning. For one score a row, the largest is `max(p, 1 - p)`.

    Thresholds take exact binomial tests, from the highest down, as in Learn then Test (Angelopoulos
    et al., 2021). A sequence starts at all of the rows, at half, at a quarter and so on, each with
    an equal share of the risk, and one that reaches the next start hands its share on.
    """
    _check_share("error", error)
    _check_share("confidence", confidence)
    batch = Batch(Description(**description), logits, labels).judged()
    thresholds, answered, wrong = answers(scoring.score_all(batch))
    answered, wrong = answered.long(), wrong.long()
    rows, risk = int(answered[-1]), 1 - confidence
    fewest = math.ceil(math.log(risk) / math.log1p(-error))
    starts = [rows]
    # A start is of use only if that many right answers would pass at its share.
    while (1 - error) ** (starts[0] // 2) <= risk / (len(starts) + 1):
        starts.insert(0, starts[0] // 2)
    places = torch.searchsorted(answered, answered.new_tensor([*starts, rows + 1])).tolist()
    chances, level, best = _chances_of_so_few(answered, wrong, error), 0.0, math.inf
    for first, end in itertools.pairwise(places):
        level += risk / len(starts)
        passed = int((chances[first:end] <= level).cumprod(0).sum())
        best = float(thresholds[first + passed - 1]) if passed else best
        level = level if first + passed == end else 0.0
    if best == math.inf:
        warnings.warn(
            f"These {rows} rows cannot promise an error of at most {error} at any threshold, so "
            f"nothing is answered. That takes {fewest} right answers at the least. Bring more "
            "rows, or allow more error.",
            stacklevel=3,
        )
    return best


def answers(rows: scoring.Scored) -> Answers:
    """Each threshold lies midway between two rows' confidences, so ties are answered together."""
    claimed, weights = rows.claims.probability[:, 0], rows.claims.weight[:, 0]
    confidences = torch.where(rows.claims.happened[:, 0] == rows.accuracy[:, 0], claimed, 1 - claimed)
    # Confidences that float32 cannot tell apart are a tie when they are served.
    levels, places = confidences.float().neg().unique(return_inverse=True)
    levels = -levels.double()
    under = torch.cat([levels[1:], levels[-1:] * (1 - 2 * _ROUNDING)])
    wrong = places.bincount(weights * ~rows.accuracy[:, 0]).cumsum(0)
    return Answers((levels + under) / 2, places.bincount(weights).cumsum(0), wrong)


def _chances_of_so_few(answered: Tensor, wrong: Tensor, rate: float) -> Tensor:
    """The binomial distribution function at each pair of rising counts.

    It walks through them a row at a time, and each row changes the function by one term.
    """
    sizes, misses = (t.diff(prepend=t.new_zeros(1)) for t in (answered, wrong))
    trials = torch.arange(int(answered[-1]), device="cpu")
    errs = trials < (answered - sizes + misses).repeat_interleave(sizes)
    n, k = trials.double(), errs.cumsum(0).double()
    ways = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
    terms = (ways + k * math.log(rate) + (n - k) * math.log1p(-rate)).exp()
    return 1 + (terms * (errs.double() - rate)).cumsum(0)[answered - 1]


def _check_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, and it is {value!r}.")
