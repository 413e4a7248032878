"""Rows without labels, read as a calibrator takes them."""

import copy
from typing import Any

import torch

from order_calib.data.arrays import as_scores
from order_calib.data.description import Description
from order_calib.data.errors import InputError
from order_calib.data.reader import Batch
from order_calib.maps.calibrator import Calibrator

# The keywords for reading rows that a function refuses if it has a calibrator and no labels.
SAID_BY_THE_CALIBRATOR = dict.fromkeys(
    ("dim", "ignore_index", "multilabel", "class_names", "sample_weight", "groups"),
    "The scores are read as the calibrator takes them, and every row counts once.",
)


def read_and_serve(
    calibrator: Calibrator, scores: Any, probabilities: bool | None
) -> tuple[Batch, Batch]:
    """The scores, checked as a fit would check them, and their calibrated logits."""
    if probabilities not in (None, calibrator.probabilities):
        raise InputError(
            "The calibrator was fitted on the other of logits and probabilities.",
            f"Give it what it was fitted on, and leave out probabilities={probabilities}.",
            option="probabilities",
        )
    if calibrator.probabilities or calibrator.lookalike_share is None:
        probabilities = calibrator.probabilities
    layout: Any = {"dim": calibrator.dim, "multilabel": calibrator.multilabel}
    rows = as_scores(scores, calibrator.multilabel, calibrator.num_classes)
    before = Batch(Description(probabilities=probabilities, **layout), rows)
    # A copy serves them, since these rows say nothing of how the calibrator is wired later.
    twin = copy.copy(calibrator)
    if not calibrator.probabilities:
        twin.lookalike_share = None
    with torch.no_grad():
        after = Batch(Description(**layout), twin(scores))
    return before.judged(), after
