import dataclasses
import html
import math
import re
from typing import Any

from order_calib.metrics.intervals import FEWEST_TO_RESAMPLE, Estimate

_TITLES = {
    "accuracy": "Accuracy, %",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE, %",
    "ece_if_calibrated": "  if calibrated",
    "classwise_ece": "Classwise ECE, %",
    "auroc": "AUROC",
}
# A value is shown to the second digit of its interval's width, within these decimals of 1.
_FEWEST_DECIMALS, _MOST_DECIMALS = 3, 6
# From here on, a value is shown to three digits.
_HUGE = 100.5


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a table, and `to_dict` gives plain values.

    Attributes:
        metrics: An `Estimate` by output and then by metric.
        differences: The same for each later output, less the first.
        changed: How many of each later output's predictions differ from the first's.
        rows: How many rows were scored.
        examples: How many independent examples those are.
        joined_by: What showed that rows belong to one example.
        segments: The comparison for each name in `by`.
    """

    metrics: dict[str, dict[str, Estimate]]
    differences: dict[str, dict[str, Estimate]]
    changed: dict[str, int]
    rows: int
    examples: int
    joined_by: tuple[str, ...]
    segments: dict[str, "Comparison"] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        def plain(found: dict[str, dict[str, Estimate]]) -> dict[str, Any]:
            return {name: {m: e._asdict() for m, e in own.items()} for name, own in found.items()}

        return vars(self) | {
            "metrics": plain(self.metrics),
            "differences": plain(self.differences),
            "joined_by": list(self.joined_by),
            "segments": {name: segment.to_dict() for name, segment in self.segments.items()},
        }

    def __repr__(self) -> str:
        blocks = self._blocks()
        columns = zip(*(row for block in blocks for row in block), strict=True)
        widths = [max(map(len, column)) for column in columns]
        lines = [
            "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in block)
            for block in blocks
        ]
        return "\n\n".join([*lines, self._caption()])

    def _repr_html_(self) -> str:
        rows = []
        for header, *body in self._blocks():
            for tag, row in [("th", header), *(("td", row) for row in body)]:
                cells = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in row)
                rows.append(f"<tr>{''.join(cells)}</tr>")
        return f"<table>{''.join(rows)}</table><p>{html.escape(self._caption())}</p>"

    def _blocks(self, heading: str = "") -> list[list[list[str]]]:
        first, *others = names = list(self.metrics)
        blocks = [[[heading, *map(str, names)], *_lines(self.metrics, "")]]
        if others:
            lines = [[title, "", *cells] for title, *cells in _lines(self.differences, "+")]
            counts = ["Changed predictions", "", *(str(self.changed[name]) for name in others)]
            blocks.append([[f"Less {first}", "", *map(str, others)], *lines, counts])
        for name, segment in self.segments.items():
            blocks += segment._blocks(f"{name}: {segment.rows:,} rows")
        return blocks

    def _caption(self) -> str:
        rows = f"{self.rows:,} rows"
        if self.joined_by:
            rows += (
                f" are {self.examples:,} independent examples, by {' and '.join(self.joined_by)}"
            )
        paired = ", paired for differences" if self.changed else ""
        intervals = f"Brackets hold 95 % intervals{paired}."
        if self.examples < FEWEST_TO_RESAMPLE:
            intervals += " With so few examples they are rough."
        return (
            f"{rows}.\n{intervals if self.examples > 1 else 'One example gives no interval.'}\n"
            '"If calibrated" is the ECE that perfect probabilities show by chance on as many rows.'
        )


def _lines(found: dict[str, dict[str, Estimate]], sign: str) -> list[list[str]]:
    lines = []
    for metric, title in _TITLES.items():
        scale = 100 if title.endswith("%") or metric == "ece_if_calibrated" else 1
        line = [Estimate(*(scale * x for x in e[metric])) for e in found.values() if metric in e]
        if not line:
            continue
        widths = [e.high - e.low for e in line if 1e-9 < e.high - e.low < math.inf]
        decimals = 1 - math.floor(math.log10(min(widths))) if widths else 2 if scale > 1 else 4
        form = f"{sign}.{min(max(decimals, _FEWEST_DECIMALS - 2 * (scale > 1)), _MOST_DECIMALS)}f"
        lines.append([title, *(_cell(estimate, form) for estimate in line)])
    return lines


def _cell(estimate: Estimate, form: str) -> str:
    short = form.partition(".")[0] + ".3g"
    value, low, high = (format(x, form if abs(x) < _HUGE else short) for x in estimate)
    value, low, high = (re.sub(r"e\+0?", "e", text) for text in (value, low, high))
    return value if math.isnan(estimate.low) or low == high else f"{value} [{low}, {high}]"
