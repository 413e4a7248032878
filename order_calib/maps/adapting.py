"""Moves a calibrator to other class proportions, by Bayes' rule."""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.arrays import plain
from order_calib.data.description import reads_rows
from order_calib.maps.built import built
from order_calib.maps.calibrator import Calibrator
from order_calib.maps.curves import straight
from order_calib.maps.proportions import Proportions
from order_calib.maps.rank_slopes import tempering
from order_calib.maps.unlabelled import SAID_BY_THE_CALIBRATOR, read_and_serve
from order_calib.nn.served import two_columns

# A proportion of 0 is read as this, so that every result stays finite.
_LEAST_PROPORTION = 1e-12
# The estimate counts so many more rows for each class, in the fit's own proportions.
_PRIOR_ROWS = 0.5
_MOST_STEPS = 300
# It ends once no proportion changes by this share of itself.
_TOLERANCE = 1e-4
# A shift counts as far as it passes chance by more than so many standard errors.
_DOUBT = 2
# The calibrator has an error of its own, which a weak classifier magnifies. It doubles a shift's
# variance where the fit's rows, times the share of a class's variance that the scores explain, come
# to this. Within calibration splits, fits of 200 rows still lost over 5 % to chance at half of it.
_ROWS_TO_TRUST = 40


@reads_rows(**SAID_BY_THE_CALIBRATOR)
def adapt(
    calibrator: Calibrator,
    proportions: Any = None,
    *,
    scores: Any = None,
    probabilities: bool | None = None,
) -> Calibrator:
    """A new calibrator, for rows whose classes are more or less common than those of the fit.

    It may change predictions. It assumes that the rows of each class look as they did in the fit.
    Adapting its result again replaces these proportions.

    Args:
        calibrator: A result of `fit`. It is left as it is.
        proportions: A share or a count for each class, in order or in a dict by name. For one score
            a row, the share of positives will do. For many labels, each label's share of positives.
        scores: In place of `proportions`: unlabelled rows to estimate them from, as the calibrator
            takes them. The estimate is shrunk toward the fit's proportions by its uncertainty.
        probabilities: False for `scores` that are logits, and look like probabilities.

    >>> import order_calib as oc
    >>> x = torch.tensor([[2.0, 0.0], [0.0, 2.0]]).repeat(10, 1)
    >>> calibrator = oc.fit(x, [0, 1] * 9 + [1, 0], method="temperature")
    >>> adapt(calibrator, [3, 1]).predict_proba(torch.zeros(1, 2))
    tensor([[0.7500, 0.2500]])
    """
    if not isinstance(calibrator, Calibrator):
        raise TypeError(f"adapt takes a result of fit, and this is a {type(calibrator).__name__}.")
    if (proportions is None) == (scores is None):
        raise TypeError("adapt needs either proportions, or scores to estimate them from.")
    if calibrator.proportions is None:
        raise ValueError(
            "This calibrator was fitted by an earlier release, which did not store its labels' "
            "proportions. Fit it again, and adapt the result."
        )
    counts = calibrator.proportions.counts.cpu().double()
    fitted = functional.normalize(counts, p=1)
    if scores is None:
        return _adapted(calibrator, fitted, _given(calibrator, proportions), "as given")
    _, served = read_and_serve(_adapted(calibrator, fitted, fitted, ""), scores, probabilities)
    logits = served.scores.reshape(-1, served.scores.shape[-1]).cpu().float()
    forecasts = (two_columns(logits, False) if served.lone_scores else logits[:, None]).softmax(2)
    source = f"as estimated from {len(forecasts)} rows"
    return _adapted(calibrator, fitted, _estimated(forecasts, counts), source)


def _adapted(calibrator: Calibrator, fitted: Tensor, wanted: Tensor, source: str) -> Calibrator:
    result: Any = copy.deepcopy(calibrator)
    result.thresholds = {}  # their promises were made for the old proportions
    bias = result.proportions.bias
    slope = result.proportions.slope
    choices, classes = bias.shape
    if slope is not None:
        tempered = straight(choices, slope) if classes == 2 else tempering(classes, slope)
        result.map = tempered.requires_grad_(False).eval().to(bias)
    shift = bias + (wanted.clamp(min=_LEAST_PROPORTION) / fitted).log().to(bias)
    tensors = {"counts": result.proportions.counts, "bias": bias, "shift": shift}
    result.proportions = built(lambda: Proportions(choices, classes, adapted=True), tensors)
    report = result.report
    if report is not None:
        shares = (wanted[:, 1] if result.multilabel else wanted[0]).tolist()
        note = (
            f"Adapted to other class proportions, {source}, so predictions can change. The "
            "figures above are those of the fit, on its own rows."
        )
        notes = report.notes
        if report.proportions is not None:  # the first is that of an earlier adaptation
            notes = notes[1:]
        result.report = dataclasses.replace(
            report, keeps_order=False, proportions=tuple(shares), notes=(note, *notes)
        )
    return result


def _given(calibrator: Calibrator, proportions: Any) -> Tensor:
    """As (choices, classes)."""
    if hasattr(proportions, "items"):  # a dict, or what pandas' value_counts returns
        proportions = _in_order(proportions, calibrator)
    shares = plain("proportions", proportions).cpu().double()
    is_one_share = calibrator.binary and shares.numel() == 1
    if shares.ndim > 1 or not (is_one_share or shares.numel() == calibrator.num_classes):
        raise ValueError(
            f"proportions needs one entry for each of the {calibrator.num_classes} classes, and "
            f"its shape is {tuple(shares.shape)}."
        )
    if is_one_share or calibrator.multilabel:
        if not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError(f"A share of positives lies from 0 to 1, and these are {shares}.")
        return two_columns(shares.view(-1), probabilities=True)
    if not (shares.min() >= 0 and 0 < shares.sum() < math.inf):
        raise ValueError(
            f"proportions must be finite, not negative and not all 0, and they are {shares}."
        )
    return shares[None] / shares.sum()


def _in_order(by_name: Any, calibrator: Calibrator) -> list[Any]:
    names = calibrator.class_names or tuple(map(str, range(calibrator.num_classes)))
    # A class goes by its name, or else by its number.
    numbered = dict(enumerate(names))
    given = {str(k) if str(k) in names else numbered.get(k, str(k)): n for k, n in by_name.items()}
    if unknown := sorted(set(given) - set(names)):
        raise ValueError(f"proportions names {unknown[0]!r}, and the classes are {names!r:.200}.")
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"proportions lacks {missing!r:.200}. Give 0 for a class that never occurs."
        )
    return [given[name] for name in names]


def _estimated(forecasts: Tensor, counts: Tensor) -> Tensor:
    """Maximum likelihood by EM (Saerens et al., 2002), shrunk toward the fit's proportions.

    `forecasts` are (rows, choices, classes) probabilities, at the fit's proportions.
    """
    rows, _, classes = forecasts.shape
    fitted_rows = counts.sum(1, keepdim=True)
    fitted = counts / fitted_rows
    prior_rows = _PRIOR_ROWS * classes
    by_choice = forecasts.transpose(0, 1).contiguous()
    ratios = torch.ones_like(fitted)
    for _ in range(_MOST_STEPS):
        likelihoods = ratios.float()[:, None] @ by_choice.mT
        expected = ratios * (likelihoods.reciprocal_() @ by_choice)[:, 0]
        last, ratios = ratios, (expected / fitted + prior_rows) / (rows + prior_rows)
        if (ratios / last - 1).abs().max() < _TOLERANCE:
            break

    # With no true shift, chance in both sets of rows moves each log-odds by 1 / sqrt(precision).
    shifts = (fitted * ratios).logit(_LEAST_PROPORTION) - fitted.logit()
    spread = forecasts.var(0, correction=0)
    explained_rows = fitted_rows * spread / (fitted * (1 - fitted))
    precisions = spread / (1 / rows + 1 / fitted_rows) / (1 + _ROWS_TO_TRUST / explained_rows)
    # All shifts share one Gaussian prior, whose variance is what they show beyond chance.
    chance = classes * (1 + _DOUBT * math.sqrt(2 / (classes - 1)))
    excess = ((shifts.square() * precisions).sum(1, keepdim=True) - chance).clamp(min=0)
    trust = excess * functional.normalize(precisions, p=1)
    return functional.normalize((fitted.logit() + shifts * trust / (1 + trust)).sigmoid(), p=1)
