"""Leaves out the rare label that lies on a stand-in score, such as a log-probability of -9999.

Its loss is thousands of times any other's, so it alone would set the temperature.
"""

import dataclasses
from typing import NamedTuple

import torch

from order_calib.fitting.collect import row_name
from order_calib.fitting.summary import Summary
from order_calib.labelled import UNKNOWN

# Outliers are at most this share of the labels, and this many times deeper than any other label and
# than a modest lead.
_MOST, _TIMES_DEEPER, _MODEST_LEAD = 0.01, 25, 0.25
# The map is left as it is down to this many times the deepest other label.
_REACH = 3
_FEWEST_LABELS, _NAMED = 20, 5


class StandIn(NamedTuple):
    reach: float  # the depth from which the default map levels off
    depth: float


def without_outliers(summary: Summary) -> tuple[Summary, StandIn | None, list[str]]:
    """The other rows, where the stand-in lies, and a note that names the rows left out."""
    depths, label_depths, _ = summary.choices(summary.weights)
    leads = depths[:, 1][(depths[:, 1] > 0) & depths[:, 1].isfinite()]
    if len(label_depths) < _FEWEST_LABELS or not len(leads):
        return summary, None, []
    deepest = label_depths.topk(max(1, int(_MOST * len(label_depths))) + 1).values
    usual = deepest[1:].clamp(min=leads.kthvalue(1 + int(_MODEST_LEAD * len(leads))).values)
    breaks = ((deepest[:-1] > _TIMES_DEEPER * usual) & (deepest[1:] > 0)).nonzero()[:, 0]
    if not len(breaks):
        return summary, None, []

    far = label_depths >= deepest[breaks[-1]]
    if summary.multilabel:
        cells = torch.zeros_like(summary.labels, dtype=torch.bool).masked_scatter(
            summary.labels != UNKNOWN, far
        )
        places, rest = (
            summary.places[cells.any(1)],
            dataclasses.replace(summary, labels=summary.labels.masked_fill(cells, UNKNOWN)),
        )
    else:
        places, rest = summary.places[far], summary[~far]
    names = ", ".join(
        row_name(place).lower().replace(":", "") for place in places[:_NAMED].tolist()
    )
    more = f" and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
    stand_in = StandIn(_REACH * float(usual[breaks[-1]]), float(deepest[0]))
    return (
        rest,
        stand_in,
        [
            f"Left out {names}{more}, where the label's score is {deepest[breaks[-1]]:.4g} or more "
            f"under the top. No other is more than {deepest[breaks[-1] + 1]:.4g} under, so that "
            "looks like a stand-in for a missing score."
        ],
    )
