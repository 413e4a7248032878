"""How often `compare`'s intervals hold the truth, and what it costs."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import order_calib as oc
from benchmarks import tables
from benchmarks.measure import Record

CPU_ONLY = True
SAMPLES = 2000
CLASSES, ROWS_A_GROUP, EXAMPLES_FOR_THE_TRUTH = 10, 20, 200_000
Draw = tuple[Tensor, Tensor, dict[str, Any]]


def independent(examples: int) -> Draw:
    """Logits of a model that is calibrated, and right two times in three."""
    logits = 3 * torch.randn(examples, CLASSES)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0], {}


def images(examples: int) -> Draw:
    """Rows along a second axis, which share most of their logits and of their luck."""

    def mostly_shared(noise: Callable[..., Tensor]) -> Tensor:
        own, shared = noise(examples, ROWS_A_GROUP, CLASSES), noise(examples, 1, CLASSES)
        return torch.where(torch.rand(examples, ROWS_A_GROUP, 1) < 0.7, shared, own)

    logits = 3 * mostly_shared(torch.randn) + 0.5 * torch.randn(examples, ROWS_A_GROUP, CLASSES)
    return logits, (logits - (-mostly_shared(torch.rand).log()).log()).argmax(-1), {}


def groups(examples: int) -> Draw:
    """The same rows, shuffled, in groups of uneven size."""
    logits, labels, _ = images(examples)
    kept = torch.arange(ROWS_A_GROUP) < torch.randint(1, ROWS_A_GROUP + 1, (examples, 1))
    order = torch.randperm(int(kept.sum()))
    return logits[kept][order], labels[kept][order], {"groups": kept.nonzero()[order, 0]}


def copies(examples: int) -> Draw:
    logits, labels, _ = independent(examples)
    return logits.repeat(5, 1), labels.repeat(5), {}


CASES = {
    "200 independent rows": (independent, 200),
    "1,000 independent rows": (independent, 1000),
    "30 images of 20 pixels": (images, 30),
    "100 named groups of 1 to 20 rows": (groups, 100),
    "200 rows, each 5 times": (copies, 200),
}


def outputs(logits: Tensor) -> dict[str, Tensor]:
    return {"overconfident": 2 * logits, "calibrated": logits}


def shares_held(draw: Callable[[int], Draw], examples: int, samples: int) -> dict[str, float]:
    """The share of samples whose interval holds the truth, for each figure."""
    logits, labels, _ = draw(EXAMPLES_FOR_THE_TRUTH)
    totals = [oc.metrics.Accumulator().update(x, labels) for x in outputs(logits).values()]
    results = []
    for _ in range(samples):
        logits, labels, options = draw(examples)
        results.append(oc.metrics.compare(outputs(logits), labels, **options))

    held: Counter[str] = Counter()
    for metric in ("nll", "brier", "accuracy", "ece", "classwise_ece"):
        first = [result.metrics["overconfident"][metric] for result in results]
        gains = [result.differences["calibrated"][metric] for result in results]
        if "ece" in metric:  # its truth is what as many rows show on average
            truths = [sum(e.value for e in found) / samples for found in (first, gains)]
        else:
            before, after = (getattr(total, metric)() for total in totals)
            truths = [before, after - before]
        names = (metric, f"{metric} difference")
        for name, found, truth in zip(names, (first, gains), truths, strict=True):
            held[name] = sum(e.low <= truth <= e.high for e in found)
    del held["accuracy difference"]  # no prediction changes
    for own in (result.metrics["calibrated"] for result in results):
        _, low, high = own["ece_if_calibrated"]
        held["ece_if_calibrated"] += low <= own["ece"].value <= high
    return {name: count / samples for name, count in held.items()}


def seconds(rows: int) -> float:
    """The least of three runs, for three outputs of 100 classes."""
    logits, labels = torch.randn(rows, 100), torch.randint(100, (rows,))
    three, times = outputs(logits) | {"cooled": logits / 2}, []
    for _ in range(3):
        start = time.perf_counter()
        oc.metrics.compare(three, labels)
        times.append(time.perf_counter() - start)
    return min(times)


def compare_cost(device: torch.device, logits: Path) -> Iterator[Record]:
    for rows in (10_000, 100_000):
        yield {"rows": rows, "seconds": round(seconds(rows), 2)}


def compare_cost_table(records: list[Record]) -> str:
    rows = [[tables.shape([r["rows"], 100]), r["seconds"]] for r in records]
    return tables.markdown(["Three outputs of", "Seconds"], rows)


def coverage(device: torch.device, logits: Path) -> Iterator[Record]:
    torch.manual_seed(0)
    for name, case in CASES.items():
        yield {"case": name} | shares_held(*case, SAMPLES)


def coverage_table(records: list[Record]) -> str:
    def percents(record: Record, figure: str) -> str:
        found = (record[name] for name in (figure, f"{figure} difference") if name in record)
        return " / ".join(f"{100 * share:.1f}" for share in found)

    figures = ("nll", "brier", "accuracy", "ece", "classwise_ece", "ece_if_calibrated")
    return tables.markdown(
        ["Sample", "NLL", "Brier", "Accuracy", "ECE", "Classwise ECE", "If calibrated"],
        [[r["case"], *(percents(r, figure) for figure in figures)] for r in records],
    )
