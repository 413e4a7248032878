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
_IN_PERCENT = ("accuracy", "ece", "ece_if_calibrated", "classwise_ece")
# A value is shown to the second digit of its interval's width, within these decimals.
_FEWEST_DECIMALS, _MOST_DECIMALS = 3, 6
# An interval that is narrower than this is none, and its value is shown as if it had this width.
_NO_WIDTH = 1e-9
_USUAL_WIDTH = 0.005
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
        """Each block of the table is a list of lines of cells, and starts with its header."""
        first, *others = map(str, self.metrics)
        blocks = [[[heading, first, *others], *_lines(self.metrics, "")]]
        if others:
            lines = [[title, "", *cells] for title, *cells in _lines(self.differences, "+")]
            counts = ["Changed predictions", "", *map(str, self.changed.values())]
            blocks.append([[f"Less {first}", "", *others], *lines, counts])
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
        if self.examples == 1:
            intervals = "One example gives no interval."
        elif self.examples < FEWEST_TO_RESAMPLE:
            intervals += " With so few examples they are rough."
        return (
            f"{rows}.\n{intervals}\n"
            '"If calibrated" is the ECE that perfect probabilities show by chance on as many rows.'
        )


def _lines(found: dict[str, dict[str, Estimate]], sign: str) -> list[list[str]]:
    lines = []
    for metric, title in _TITLES.items():
        estimates = [own[metric] for own in found.values() if metric in own]
        widths = [high - low for _, low, high in estimates if _NO_WIDTH < high - low < math.inf]
        decimals = 1 - math.floor(math.log10(min(widths, default=_USUAL_WIDTH)))
        shift = 2 if metric in _IN_PERCENT else 0
        decimals = min(max(decimals, _FEWEST_DECIMALS) - shift, _MOST_DECIMALS)
        if estimates:
            lines.append([title, *(_cell(e, 10**shift, sign, decimals) for e in estimates)])
    return lines


def _cell(estimate: Estimate, scale: int, sign: str, decimals: int) -> str:
    def shown(number: float) -> str:
        if abs(number) < _HUGE:
            return f"{number:{sign}.{decimals}f}"
        return re.sub(r"e\+0?", "e", f"{number:{sign}.3g}")

    value, low, high = (shown(scale * number) for number in estimate)
    return value if math.isnan(estimate.low) or low == high else f"{value} [{low}, {high}]"
