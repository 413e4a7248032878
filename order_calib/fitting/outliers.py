"""Leaves out the rare label that lies on a stand-in score, such as a log-probability of -9999.

Its loss is thousands of times any other's, so it alone would set the temperature.
"""

from typing import NamedTuple

from torch import Tensor

from order_calib.data.arrays import selected
from order_calib.data.names import UNKNOWN
from order_calib.fitting.summary import Summary, place_name

# Outliers are at most this share of the labels.
_MOST = 0.01
# They lie this many times deeper than any other label, and than a modest lead of the top score.
_TIMES_DEEPER = 25
# A modest lead is longer than this share of the rows' leads.
_MODEST_LEAD = 0.25
# The map is left as it is down to this many times the deepest other label.
_REACH = 3
_FEWEST_LABELS = 20
_ROWS_NAMED = 5


class StandIn(NamedTuple):
    reach: float  # the depth from which the default map levels off
    depth: float


def without_outliers(
    summary: Summary, counts: Tensor, notes: list[str]
) -> tuple[Summary, StandIn | None]:
    """The other rows, and where the stand-in lies. It adds a note that names the rows left out."""
    choices = summary.choices(summary.traits.weight, counts)
    label_depths = choices.label_depths
    modest_lead = choices.lead_at(_MODEST_LEAD)
    if len(label_depths) < _FEWEST_LABELS or not modest_lead:
        return summary, None
    deepest = label_depths.topk(max(1, int(_MOST * len(label_depths))) + 1).values
    usual = deepest[1:].clamp(min=modest_lead)
    breaks = ((deepest[:-1] > _TIMES_DEEPER * usual) & (deepest[1:] > 0)).nonzero()
    if not len(breaks):
        return summary, None

    last = int(breaks[-1])
    far = label_depths >= deepest[last]
    if summary.multilabel:
        known = summary.labels != UNKNOWN
        cells = known.masked_scatter(known, far)
        rest = summary._replace(labels=summary.labels.masked_fill(cells, UNKNOWN))
        far = cells.any(1)
    else:
        rest = selected(summary, ~far)
    places = summary.places[far].tolist()
    names = ", ".join(f"{place_name(*where)}row {row}" for *where, row in places[:_ROWS_NAMED])
    more = f" and {len(places) - _ROWS_NAMED} more" if len(places) > _ROWS_NAMED else ""
    notes.append(
        f"Left out {names.lower().replace(':', '')}{more}, where the label's score is "
        f"{deepest[last]:.4g} or more under the top. No other is more than {deepest[last + 1]:.4g} "
        "under, so that looks like a stand-in for a missing score."
    )
    return rest, StandIn(_REACH * float(usual[last]), float(deepest[0]))
