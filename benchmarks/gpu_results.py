"""The GPU's tables and plot. Each names the card and the commit that it was timed on.

results/cuda.json is a run of this benchmark. results/h200.json holds later kernels' times on
another card, beside those of the earlier kernels and of eager PyTorch there.
"""

import json
import math
from pathlib import Path

import order_calib as oc
from benchmarks import sections, tables
from benchmarks.measure import Record

RESULTS = Path(__file__).parent / "results"
_LARGE_ELEMENTS = 2**23


def _load(name: str) -> dict[str, Record]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _card(machine: Record) -> str:
    """Such as "H100", from "NVIDIA H100 80GB HBM3"."""
    return machine["gpu"].split()[1]


def _case(call: str, classes: int, dim: int, values: str = "random") -> str:
    name = "The op" if call == "order_preserving" else f"`{call}`"
    details = [f"{classes:,} classes"]
    if dim != -1:
        details.append(f"`dim={dim}`")
    if values != "random":
        details.append(values)
    return ", ".join([name, *details])


def _benchmarked() -> tuple[Record, dict[str, dict[str, float]]]:
    """The machine, and each contender's microseconds for each large batch."""
    results, found = _load("cuda"), {}
    for r in results["headline"]["records"] + results["modules"]["records"]:
        call, shape = r.get("op") or r["module"], r["shape"]
        if call != "OrderPreserving" and math.prod(shape) > _LARGE_ELEMENTS:
            case = _case(call, shape[1], -1 if len(shape) == 2 else 1)
            found[case] = {name: timing["seconds"] * 1e6 for name, timing in r["both"].items()}
    return results["headline"]["machine"], found


def _redesigned() -> tuple[Record, dict[str, Record]]:
    section = _load("h200")["redesign"]
    by_case = {_case(r["call"], r["classes"], r["dim"], r["values"]): r for r in section["records"]}
    return section["machine"], by_case


def _microseconds(value: float | None) -> str:
    return "–" if value is None else f"{value:,.0f}"


def overview() -> str:
    (first, earlier), (second, later) = _benchmarked(), _redesigned()
    header = [
        "µs",
        f"Eager, {_card(first)}",
        f"`torch.compile`, {_card(first)}",
        f"Ours at {first['code']}, {_card(first)}",
        f"Ours at {second['code']}, {_card(second)}",
    ]
    rows = []
    for case, times in earlier.items():
        values = times["eager"], times["compiled"], times["ours"], later[case]["ours"]
        rows.append([case, *map(_microseconds, values)])
    return tables.markdown(header, rows)


def redesign() -> str:
    machine, records = _redesigned()
    header = [
        f"µs on an {_card(machine)}",
        "Eager",
        f"Ours at {machine['code_before']}",
        f"Ours at {machine['code']}",
    ]
    rows = [
        [case, *(_microseconds(r[key]) for key in ("eager", "before", "ours"))]
        for case, r in records.items()
    ]
    return tables.markdown(header, rows)


def table(name: str) -> str:
    """One of the two above, or a section of the benchmark."""
    if name in ("overview", "redesign"):
        return overview() if name == "overview" else redesign()
    section = _load("cuda")[name]
    machine = section["machine"]
    drawn = sections.find()[name].table(section["records"])
    return f"On an {_card(machine)}, at commit {machine['code']}:\n\n{drawn}"


def plot(path: Path) -> None:
    (first, earlier), (second, later) = _benchmarked(), _redesigned()
    bars = {
        f"Eager PyTorch, {_card(first)}": ([t["eager"] for t in earlier.values()], "silver"),
        f"torch.compile, {_card(first)}": ([t["compiled"] for t in earlier.values()], "C0"),
        f"order_calib at {first['code']}, {_card(first)}": (
            [t["ours"] for t in earlier.values()],
            "C1",
        ),
        f"order_calib at {second['code']}, {_card(second)}": (
            [later[case]["ours"] for case in earlier],
            "C3",
        ),
    }
    figure = oc.plots.new_figure(8, 6)
    axes = figure.subplots()
    height = 1 / (len(bars) + 1)
    for number, (label, (times, colour)) in enumerate(bars.items()):
        places = [row + (number - (len(bars) - 1) / 2) * height for row in range(len(earlier))]
        drawn = axes.barh(places, times, height, label=label, color=colour)
        axes.bar_label(drawn, fmt="{:,.0f}", padding=2, fontsize=7)
    axes.set_yticks(range(len(earlier)), [case.replace("`", "") for case in earlier])
    axes.set(xscale="log", xlim=(100, 50_000), ylim=(len(earlier) - 0.5, -0.5))
    axes.set_xlabel("µs, forward and backward, for 2²⁴ logits (lower is better)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(path)
