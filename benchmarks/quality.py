"""How well `oc.fit` calibrates each file of real classifier outputs, beside its peers."""

import importlib.util
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import order_calib as oc
from benchmarks import tables
from benchmarks.calibration import EXTREME_FILES, Outputs, files
from benchmarks.measure import Record

CPU_ONLY = True
SEEDS = (0, 1, 2)
FEW_ROWS = 200


def peer(name: str) -> Any:
    """A calibrator of probmetrics, with its defaults."""
    from probmetrics.calibrators import get_calibrator
    from probmetrics.calibrators.orderpreserving import IntraOrderPreservingCalibrator

    torch.manual_seed(0)
    return IntraOrderPreservingCalibrator() if name == "oi" else get_calibrator(name)


def _run_peer(name: str, outputs: Outputs) -> Record:
    from probmetrics.distributions import CategoricalLogits, CategoricalProbs

    def kind(scores: torch.Tensor) -> Any:
        if not outputs.val.probabilities:
            return CategoricalLogits(scores)
        return CategoricalProbs(scores / scores.sum(1, keepdim=True))

    theirs = peer(name)
    theirs.fit_torch(kind(outputs.val.scores), outputs.val.labels.long())
    return outputs.score(theirs.predict_proba_torch(kind(outputs.test.scores)).get_probs(), True)


def quality(device: torch.device, logits: Path) -> Iterator[Record]:
    for outputs in files(logits):
        val, test = outputs.val, outputs.test
        record = {"file": outputs.name, "shape": list(val.scores.shape)}
        record["raw"] = outputs.score(test.scores, val.probabilities)
        record["temperature"] = outputs.run(method="temperature")
        record["auto"] = [outputs.run(seed=seed) for seed in SEEDS]
        record["freed"] = outputs.run(keep_predictions=False)
        record["few_rows"] = [
            {
                method: outputs.run(FEW_ROWS, seed, method=method)
                for method in ("temperature", "auto")
            }
            for seed in SEEDS
        ]
        if importlib.util.find_spec("probmetrics"):
            sms = "sms" if val.scores.shape[1] > 2 else "quadratic-scaling"
            record |= {"peer": _run_peer("oi", outputs), "sms": _run_peer(sms, outputs)}
        if val.scores.shape[1] == 2 and not val.probabilities:
            one_score = oc.fit(val.scores.diff()[:, 0], val.labels)(test.scores.diff()[:, 0])
            record["one_score"] = round(oc.metrics.nll(one_score, test.labels), 6)
        yield record


def _with_best_in_bold(entries: list[Record | None]) -> list[str]:
    best = min(round(entry["nll"], 4) for entry in entries if entry)
    cells = [f"{e['nll']:.4f} ({e['ece']:.1%})" if e else "–" for e in entries]
    return [f"**{cell}**" if cell.startswith(f"{best:.4f}") else cell for cell in cells]


def quality_table(records: list[Record]) -> str:
    rows = [
        [
            f"{r['file']}, {tables.shape(r['shape'])}",
            *_with_best_in_bold([r["raw"], r["temperature"], r.get("peer"), r["auto"][0]]),
            *_with_best_in_bold([r.get("sms"), r["freed"]]),
        ]
        for r in records
    ]
    ordinary = [r for r in records if r["file"] not in EXTREME_FILES] or records

    def line(title: str, pairs: Callable[[Record], list[tuple[Record, Record]]]) -> list[object]:
        by_run = list(zip(*map(pairs, ordinary), strict=True))
        nll, brier = (
            [[ours[m] / other[m] for ours, other in run] for run in by_run]
            for m in ("nll", "brier")
        )
        means = ", ".join(f"{statistics.geometric_mean(run):.3f}" for run in nll)
        changed = sum(ours["changed"] for run in by_run for ours, _ in run)
        return [title, means, *(f"{max(map(max, ratios)):.3f}" for ratios in (nll, brier)), changed]

    summary = [
        line(
            "The default ÷ temperature scaling",
            lambda r: [(run, r["temperature"]) for run in r["auto"]],
        ),
        line(
            f"The default ÷ temperature scaling, both fitted on {FEW_ROWS} rows",
            lambda r: [(run["auto"], run["temperature"]) for run in r["few_rows"]],
        ),
    ]
    if "sms" in ordinary[0]:
        summary.append(line("`keep_predictions=False` ÷ SMS", lambda r: [(r["freed"], r["sms"])]))
    header = [
        "File, calibration rows × classes",
        "Raw",
        "Temperature",
        "probmetrics",
        "`oc.fit`",
        "SMS",
        "`keep_predictions=False`",
    ]
    ratios = [
        f"Ratio on the {len(ordinary)} ordinary files",
        "NLL, geometric mean for each seed",
        "Worst NLL",
        "Worst Brier",
        "Predictions changed",
    ]
    one_score = " and ".join(
        f"{r['one_score']:.4f} on `{r['file']}`" for r in records if "one_score" in r
    )
    return "\n\n".join([tables.markdown(header, rows), tables.markdown(ratios, summary)]) + (
        "\n\nIf a file's two logits are passed as one score, their difference, the default fit's "
        f"NLL is {one_score}."
        if one_score
        else ""
    )
