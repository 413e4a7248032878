import dataclasses
import json
import textwrap
from typing import Any

_WIDTH = 100  # of a printed line


@dataclasses.dataclass(frozen=True)
class Report:
    """What `fit` chose, and why. NLLs are in nats a row, on folds that were held out."""

    requested: str
    # What the calibrator is: "temperature", "blend", or the one method that it holds.
    method: str
    rows: int
    num_classes: int
    temperature: float
    keeps_order: bool = True
    # Whether every optimiser had stopped improving when it ended.
    converged: bool = True
    folds: int = 0
    # Each candidate's share of the calibrator, and its NLL.
    weights: dict[str, float] = dataclasses.field(default_factory=lambda: {"temperature": 1.0})
    held_out_nll: dict[str, float] = dataclasses.field(default_factory=dict)
    # How much lower the calibrator's NLL is than temperature scaling's, with a 95 % interval.
    gain: float = 0.0
    gain_interval: tuple[float, float] = (0.0, 0.0)
    # The architecture or penalty that won, where there was a choice.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The independent examples among the rows. A file of format version 1 does not say.
    examples: int | None = None
    # The "nll", "brier" and "ece" of the "raw" scores, of the "temperature" and of the "result".
    # They are estimates: wide rows are summarised, and a probability of 0 is read as 1e-38.
    metrics: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    # What `adapt` was given or estimated: each class's share, or each label's share of positives.
    proportions: tuple[float, ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), default=lambda number: number.item())

    @classmethod
    def from_json(cls, text: str) -> "Report":
        fields: dict[str, Any] = json.loads(text)
        fields.update({name: tuple(v) for name, v in fields.items() if isinstance(v, list)})
        return cls(**fields)

    def __str__(self) -> str:
        order = "keeps every prediction" if self.keeps_order else "CAN CHANGE PREDICTIONS"
        settings = "".join(f", {name} {value}" for name, value in self.settings.items())
        examples = ""
        if self.examples not in (None, self.rows):
            examples = f", in {self.examples} independent examples"
        ending = "Converged" if self.converged else "Did not converge"
        lines = [
            f"Chose {self.method}{settings}, which {order}.",
            f"Fitted on {self.rows} rows of {self.num_classes} classes{examples}. "
            f"Temperature {self.temperature:.5g}. {ending}.",
        ]
        if self.metrics:
            lines.append(f"  {'held out' if self.folds else '':24}NLL     Brier     ECE")
            for name, row in self.metrics.items():
                lines.append(f"  {name:14}{row['nll']:#13.5g}{row['brier']:10.5f}{row['ece']:8.2%}")
            lines.append("  These figures are approximate. metrics.compare gives exact ones.")
        if self.held_out_nll:
            lines.append("  candidate      held-out NLL  weight")
            for name, nll in self.held_out_nll.items():
                weight = f"{self.weights[name]:8.2f}" if name in self.weights else ""
                lines.append(f"  {name:14}{nll:#13.5g}{weight}")
        if self.method != "temperature":
            low, high = self.gain_interval
            lines.append(
                f"Gain over temperature scaling in {self.folds} folds: {self.gain:.5f} "
                f"(95 % interval {low:.5f} to {high:.5f})."
            )
        if self.proportions is not None:
            shares = ", ".join(f"{share:.3g}" for share in self.proportions)
            lines += textwrap.wrap(f"Adapted to the proportions {shares}.", _WIDTH, max_lines=8)
        lines += [textwrap.fill(f"Note: {note}", _WIDTH) for note in self.notes]
        return "\n".join(lines)
