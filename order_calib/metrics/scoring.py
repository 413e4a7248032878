"""What each row claims, and what happened. Every metric and plot starts from here."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from order_calib.data.labelled import UNKNOWN, Batch, Chunk, as_scores, has_one_score
from order_calib.data.resemblance import Resemblance, WrongKindError

NO_ROWS = "There are no rows to score: none were given, or all are unlabelled or have weight 0."
# For several outputs: one answer for all, or one for each name.
Probabilities = bool | Mapping[str, bool | None] | None


class Claims(NamedTuple):
    """Probabilities of events, whether each came true, and their weights, all (rows, events)."""

    probability: Tensor
    happened: Tensor
    weight: Tensor

    def pooled(self) -> "Claims":
        return Claims(*(t.reshape(-1, 1) for t in self))


class Scored(NamedTuple):
    """A chunk on the CPU, in float64. A row has one cell, or if multi-label, one for each label."""

    # That the prediction is right, or for a score that stands alone, that its label is 1.
    claims: Claims
    # That the label is this class, for each class.
    classes: Claims
    nll: Tensor
    brier: Tensor
    accuracy: Tensor
    prediction: Tensor


def by_positive_class(batch: Batch) -> bool:
    return batch.binary or batch.multilabel


def score(batch: Batch, chunk: Chunk) -> Scored:
    # Everything ends on the CPU, and MPS has no float64.
    scores, labels, weights = (
        chunk.scores.cpu().double(),
        chunk.labels.cpu(),
        chunk.weights[:, None],
    )
    if batch.multilabel:
        return _score_labels(scores, labels, weights, batch.probabilities)
    labels, prediction = labels[:, None], scores.argmax(1, keepdim=True)
    if batch.probabilities:
        probabilities, nll = scores, -scores.gather(1, labels).log()
    else:
        probabilities, nll = scores.softmax(1), -scores.log_softmax(1).gather(1, labels)
    is_label = labels == torch.arange(scores.shape[1], device="cpu")
    event = torch.ones_like(labels) if batch.binary else prediction
    return Scored(
        Claims(probabilities.gather(1, event), labels == event, weights),
        Claims(probabilities, is_label, weights.expand_as(scores)),
        nll,
        (probabilities - is_label.double()).square().sum(1, keepdim=True),
        (prediction == labels).double(),
        prediction,
    )


def _score_labels(scores: Tensor, labels: Tensor, weights: Tensor, probabilities: bool) -> Scored:
    """Each cell counts as a row with one score."""
    positive, known = labels == 1, labels != UNKNOWN
    if probabilities:
        claimed, nll = scores, -torch.where(positive, scores.log(), (-scores).log1p())
    else:
        claimed, nll = scores.sigmoid(), -functional.logsigmoid(scores.where(positive, -scores))
    prediction = scores > (0.5 if probabilities else 0)
    claims = Claims(claimed, positive, weights * known)
    brier = 2 * (claimed - positive.double()).square()
    return Scored(claims, claims, nll, brier, (prediction == positive).double(), prediction)


def score_all(batch: Batch, probabilities: bool | None) -> Iterator[tuple[Chunk, Scored]]:
    """Every chunk of a batch that is all the rows, which are judged once the last is read."""
    resemblance, empty = Resemblance(), True
    for chunk in batch.chunks():
        if probabilities is None:
            resemblance += batch.resemblance(chunk)
        empty = False
        yield chunk, score(batch, chunk)
    if empty:
        raise ValueError(NO_ROWS)
    resemblance.check(probabilities)


def unlabelled(scores: Any, dim: int, multilabel: bool, probabilities: bool | None) -> Batch:
    """Scores with every label 0, to check them or to read their claims."""
    scores = as_scores(scores, multilabel)
    alone = multilabel or has_one_score(scores, dim)
    labels = torch.zeros(scores.shape if alone else scores.select(dim, 0).shape, device="cpu")
    return Batch(
        scores,
        labels,
        dim=dim,
        ignore_index=None,
        probabilities=probabilities,
        multilabel=multilabel,
    )


def joined(parts: list[Claims]) -> Claims:
    return Claims._make(map(torch.cat, zip(*parts, strict=True)))


def named_batches(
    outputs: Mapping[str, Any], probabilities: Probabilities, *rest: Any, **reading: Any
) -> dict[str, tuple[Batch, bool | None]]:
    """A batch for each output, over the same labels, and what was said of its scores."""
    if not isinstance(outputs, Mapping) or not outputs:
        raise TypeError(
            'outputs must name one set of scores or more, as in {"raw": a, "calibrated": b}, and '
            f"it is {'empty' if isinstance(outputs, Mapping) else f'a {type(outputs).__name__}'}."
        )
    if not isinstance(probabilities, Mapping):
        if probabilities not in (None, False, True):
            raise TypeError(
                "probabilities must be None, False, True, or a dict of those by the outputs' "
                f"names, and it is {probabilities!r}."
            )
        probabilities = dict.fromkeys(outputs, probabilities)
    if unknown := [name for name in probabilities if name not in outputs]:
        raise ValueError(f"probabilities names {unknown}, and the outputs are {list(outputs)}.")
    batches = {}
    for name, scores in outputs.items():
        said = probabilities.get(name)
        with naming(name, len(outputs)):
            batches[name] = Batch(scores, *rest, probabilities=said, **reading), said
    widths = {name: 1 if b.binary else b.num_classes for name, (b, _) in batches.items()}
    if len(set(widths.values())) > 1:
        raise ValueError(f"Every output needs as many scores a row, and they have {widths}.")
    return batches


@contextlib.contextmanager
def naming(name: str, outputs: int) -> Iterator[None]:
    """Says which of several outputs an error is about."""
    try:
        yield
    except ValueError as error:
        if outputs == 1:
            raise
        alone = f" To say so of one output, pass probabilities={{{name!r}: ...}}."
        raise ValueError(f"{name}: {error}" + alone * isinstance(error, WrongKindError)) from None
