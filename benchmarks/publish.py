"""Redraws the docs' tables and plots from benchmarks/results/cpu.json."""

import json
import re
from pathlib import Path

import order_calib as oc
from benchmarks import calibration, sections
from benchmarks.measure import Record

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"
_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(name: str, results: dict[str, Record]) -> str:
    if name == "machine":
        # One section sets its own thread count, so the headline's stands for all.
        threads = {"threads": results["headline"]["machine"]["threads"]}
        line = (
            "Measured on {date}: {cpu}, {threads} threads, `{backend}`. torch {torch}, "
            "NumPy {numpy}, UMNN {umnn}, zuko {zuko}, probmetrics {probmetrics}."
        )
        return "\n\n".join(
            dict.fromkeys(line.format(**s["machine"] | threads) for s in results.values())
        )
    return sections.find()[name].table(results[name]["records"])


def with_tables(text: str, results: dict[str, Record]) -> str:
    return _MARKED.sub(lambda found: f"{found[1]}{table(found[2], results)}\n{found[3]}", text)


def plot_speed(results: dict[str, Record]) -> None:
    records = results["headline"]["records"] + results["sweep"]["records"]
    records = sorted(
        (r for r in records if r["group"] in ("headline", "widths")), key=lambda r: r["shape"][1]
    )
    figure = oc.plots.new_figure(8, 3.6)
    axes = figure.subplots()
    lines = {
        "eager": "Eager PyTorch",
        "compiled": "torch.compile",
        "numpy.argsort": "numpy.argsort alone (1 thread)",
        "ours": "order_calib",
        "copy": "A copy of the same bytes",
    }
    for name, title in lines.items():
        times = [
            r["both"][name]["seconds"] / (r["shape"][0] * r["shape"][1]) * 1e9 for r in records
        ]
        style = (
            {"color": "C3", "linewidth": 2.5}
            if name == "ours"
            else {"color": "grey"}
            if name == "copy"
            else {}
        )
        axes.loglog([r["shape"][1] for r in records], times, ".-", label=title, **style)
    axes.set(
        xlabel="Classes",
        ylabel="ns a logit (lower is better)",
        title="Forward and backward on the CPU",
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(IMAGES / "speed.png")


def plot_curves(results: dict[str, Record]) -> None:
    figure = oc.plots.new_figure(11, 6)
    grid, records = figure.subplots(2, 3), results["curves"]["records"]
    methods = list(dict.fromkeys(r["method"] for r in records))
    for row, (key, label) in zip(
        grid, [("percent", "Calibration rows used, %"), ("penalty", "Penalty")], strict=True
    ):
        for axes, (metric, title) in zip(
            row, [("accuracy", "Accuracy"), ("nll", "NLL"), ("ece", "ECE")], strict=True
        ):
            for i, method in enumerate(methods):
                points = [
                    (r[key], r[metric]) for r in records if r["method"] == method and key in r
                ]
                if points:
                    axes.plot(*zip(*points, strict=True), ".-", color=f"C{i}", label=method)
            axes.set(xlabel=label, ylabel=title, xscale="log" if key == "penalty" else "linear")
            axes.grid(alpha=0.3)
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(methods)
    )
    figure.savefig(IMAGES / "curves.png")


def plot_examples() -> None:
    """The pictures of docs/metrics.md, which need the real logits."""
    for outputs in calibration.files(calibration.FOLDER, calibration.CURVES_FILE):
        calibrator, x = outputs.fit(method="diag")[0], outputs.test.scores
        oc.plots.reliability(x, calibrator(x), outputs.test.labels).savefig(
            IMAGES / "reliability.png"
        )
        oc.plots.diagonal(calibrator).savefig(IMAGES / "diagonal.png")


def main() -> None:
    results = json.loads((ROOT / "benchmarks" / "results" / "cpu.json").read_text())
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        page.write_text(with_tables(page.read_text("utf-8"), results), "utf-8")
    plot_speed(results)
    plot_curves(results)
    plot_examples()


if __name__ == "__main__":
    main()
