"""Redraws the docs' tables and plots from benchmarks/results/."""

import json
import re
from pathlib import Path

import order_calib as oc
from benchmarks import gpu_results, pictures, sections, tables
from benchmarks.measure import Record, unsteady

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"
# The sections whose timings the README quotes. Of integration it quotes one network.
QUOTED = ("headline", "modules", "calibrator", "integration")
_QUOTED_HIDDEN = 50
_PACKAGES = ("torch", "NumPy", "UMNN", "zuko", "probmetrics")
_STYLES = {"ours": {"color": "C3", "linewidth": 2.5}, "copy": {"color": "grey"}}
_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def machine(results: dict[str, Record]) -> str:
    """One line for each machine, with the packages that any of its runs had."""
    machines: dict[str, dict[str, None]] = {}
    for run in (section["machine"] for section in results.values()):
        packages = machines.setdefault("Measured on {cpu}, `{backend}`".format(**run), {})
        packages |= {
            f"{title} {run[title.lower()]}": None for title in _PACKAGES if run[title.lower()]
        }
    return "\n\n".join(
        f"{name}, with {', '.join(packages)}." for name, packages in machines.items()
    )


def serving(results: dict[str, Record]) -> str:
    """The calibrator's time on the fastest backend, as a multiple of temperature scaling's."""
    records = results["calibrator"]["records"]
    by_rows: dict[int, dict[int, str]] = {}
    for r in records:
        if r["backend"] == records[0]["backend"]:
            by_rows.setdefault(r["rows"], {})[r["width"]] = (
                f"{1 / tables.ratio(r['forward'], 'softmax'):.1f}"
            )
    lines = [[f"{rows} row{'s' * (rows > 1)}", *cells.values()] for rows, cells in by_rows.items()]
    return tables.markdown(["Classes", *map(str, by_rows[records[0]["rows"]])], lines)


def overview(results: dict[str, Record]) -> str:
    """The op and the modules by width, each against the better of eager and compiled PyTorch."""
    found: dict[str, dict[str, str]] = {}
    shapes = [tables.shape(r["shape"]) for r in results["headline"]["records"]]
    for r in results["headline"]["records"] + results["modules"]["records"]:
        row = found.setdefault(r.get("op") or r["module"], {})
        row[tables.shape(r["shape"])] = tables.times(r["both"], "eager", "compiled")
    rows = [[f"`{name}`", *(row.get(s, "–") for s in shapes)] for name, row in found.items()]
    return tables.markdown(["Rows × classes", *shapes], rows)


def quoted(name: str, results: dict[str, Record]) -> list[Record]:
    records = results[name]["records"]
    return [r for r in records if name != "integration" or r["hidden"] == _QUOTED_HIDDEN]


def integrals(results: dict[str, Record]) -> str:
    """`integrate` against the faster of the two other packages."""
    gains = " and ".join(
        f"**{tables.times(r['both'], 'UMNN', 'zuko')}** as fast for {r['count']:,} integrals"
        for r in quoted("integration", results)
    )
    return (
        f"With two hidden layers of {_QUOTED_HIDDEN} units, it is {gains}, against the faster of "
        "the libraries UMNN and zuko."
    )


def table(name: str, results: dict[str, Record]) -> str:
    if name.startswith("gpu_"):
        return gpu_results.table(name.removeprefix("gpu_"))
    if summary := {f.__name__: f for f in (machine, overview, serving, integrals)}.get(name):
        return summary(results)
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
        "numpy.argsort": "numpy.argsort alone",
        "ours": "order_calib",
        "copy": "A copy of the same bytes",
    }
    for name, title in lines.items():
        times = [
            r["both"][name]["seconds"] / (r["shape"][0] * r["shape"][1]) * 1e9 for r in records
        ]
        style = _STYLES.get(name, {})
        axes.loglog([r["shape"][1] for r in records], times, ".-", label=title, **style)
    axes.set(
        xlabel="Classes",
        ylabel="ns a logit (lower is better)",
        title="Forward and backward on one CPU thread",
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


def main() -> None:
    results = json.loads((ROOT / "benchmarks" / "results" / "cpu.json").read_text())
    if noisy := [name for name in QUOTED if unsteady(quoted(name, results))]:
        raise SystemExit(
            "The README's figures need steady timings. On a quiet machine, run "
            f"`python -m benchmarks {' '.join(noisy)}`."
        )
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        page.write_text(with_tables(page.read_text("utf-8"), results), "utf-8")
    plot_speed(results)
    plot_curves(results)
    gpu_results.plot(IMAGES / "gpu.png")
    pictures.main()


if __name__ == "__main__":
    main()
