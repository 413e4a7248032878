"""Leaves out the rare label that lies on a stand-in score, such as a log-probability of -9999.

Its loss is thousands of times any other's, so it alone would set the temperature.
"""

import dataclasses
from typing import NamedTuple

import torch

from order_calib.data.names import UNKNOWN
from order_calib.fitting.summary import Summary, place_name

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
    choices = summary.choices(summary.traits.weight)
    label_depths, leads = choices.label_depths, choices.first_gaps()
    if len(label_depths) < _FEWEST_LABELS or not len(leads):
        return summary, None, []
    deepest = label_depths.topk(max(1, int(_MOST * len(label_depths))) + 1).values
    usual = deepest[1:].clamp(min=leads.kthvalue(1 + int(_MODEST_LEAD * len(leads))).values)
    breaks = ((deepest[:-1] > _TIMES_DEEPER * usual) & (deepest[1:] > 0)).nonzero()[:, 0]
    if not len(breaks):
        return summary, None, []

    nearest, others = deepest[breaks[-1] : breaks[-1] + 2]
    far = label_depths >= nearest
    if summary.multilabel:
        known = summary.labels != UNKNOWN
        cells = torch.zeros_like(known).masked_scatter(known, far)
        rest = dataclasses.replace(summary, labels=summary.labels.masked_fill(cells, UNKNOWN))
        far = cells.any(1)
    else:
        rest = summary[~far]
    places = summary.places[far].tolist()
    names = ", ".join(f"{place_name(*where)}row {row}" for *where, row in places[:_NAMED])
    names = names.lower().replace(":", "")
    more = f" and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
    note = (
        f"Left out {names}{more}, where the label's score is {nearest:.4g} or more under the top. "
        f"No other is more than {others:.4g} under, so that looks like a stand-in for a missing "
        "score."
    )
    return rest, StandIn(_REACH * float(usual[breaks[-1]]), float(deepest[0])), [note]
