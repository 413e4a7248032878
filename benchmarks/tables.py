"""One Markdown table for each section of the results."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.measure import Record

# Rahimi et al. (2020) on CIFAR-10 with DenseNet-40: NLL, and ECE in percent as the authors
# corrected it.
PAPER = {
    "raw": (0.42821, 5.50),
    "temperature": (0.22509, 0.95),
    "dirichlet": (0.22371, None),
    "matrix": (0.22240, None),
    "diag": (0.22551, 0.83),
    "oi": (0.23097, 1.03),
    "op": (0.22798, 1.08),
}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def _time(timing: Record) -> str:
    seconds = timing["seconds"]
    value = (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.{2 if seconds < 0.1 else 0}f} ms"
    )
    return f"{value} ±{timing['spread'] / 2:.0%}"


def _megabytes(*sizes: int) -> str:
    return " / ".join(f"{size / 1e6:.{1 if size < 1e8 else 0}f}" for size in sizes)


def ratio(times: Record, *names: str) -> float:
    """How many times ours the fastest of `names` takes."""
    return min(times[name]["seconds"] for name in names) / times["ours"]["seconds"]


def _times(times: Record, *names: str) -> str:
    if not all(name in times for name in names):
        return "–"
    value = ratio(times, *names)
    return f"{value:.2f}×" if value < 3 else f"{value:.1f}×"


def case_name(record: Record) -> str:
    usual = {"dim": -1, "dtype": "float32", "values": "random", "op": "order_preserving"}
    unusual = [
        f"dim={record[k]}" if k == "dim" else record[k] for k, v in usual.items() if record[k] != v
    ]
    return ", ".join([_shape(record["shape"]), *unusual])


def sweep(records: list[Record]) -> str:
    others = ("eager", "compiled", "numpy.argsort", "copy")
    return _table(
        ["Case", "Ours", *others, "Forward alone", "Peak MB, ours / eager"],
        [
            [
                case_name(r),
                _time(r["both"]["ours"]),
                *(_times(r["both"], name) for name in others),
                _times(r["forward"], "eager", "compiled"),
                _megabytes(*(r["both"][name]["peak_bytes"] for name in ("ours", "eager"))),
            ]
            for r in records
        ],
    )


def headline(records: list[Record]) -> str:
    mean = statistics.geometric_mean(ratio(r["both"], "eager", "compiled") for r in records)
    return f"{sweep(records)}\n\nGeometric mean against the faster baseline: {mean:.1f}×."


def scaling(records: list[Record]) -> str:
    rows = []
    for r in records:
        first, second = r["both"].values()
        name = (
            f"{_shape(r['small'])} to {_shape(r['large'])}"
            if "small" in r
            else f"{_shape(r['shape'])}, {' to '.join(r['both'])} threads"
        )
        time, memory = (second[key] / first[key] for key in ("seconds", "peak_bytes"))
        rows.append(
            [name, f"{time:.1f}×" if "small" in r else f"{1 / time:.2f}× faster", f"{memory:.1f}×"]
        )
    return _table(["Change", "Time", "Peak memory"], rows)


def integration(records: list[Record]) -> str:
    return _table(
        [
            "Hidden",
            "Integrals",
            "Ours",
            "UMNN",
            "zuko",
            "Our reference",
            "Forward alone, UMNN",
            "Peak MB, ours / at 500 steps / UMNN",
        ],
        [
            [
                (r["hidden"],) * 2,
                r["count"],
                _time(r["both"]["ours"]),
                *(_times(r["both"], name) for name in ("UMNN", "zuko", "eager")),
                _times(r["forward"], "UMNN"),
                _megabytes(
                    r["both"]["ours"]["peak_bytes"],
                    r["peak_bytes_at_ten_times_the_steps"],
                    r["both"].get("UMNN", {}).get("peak_bytes", 0),
                ),
            ]
            for r in records
        ],
    )


def diagonal(records: list[Record]) -> str:
    (r,) = records
    share = r["shape"][0] * r["shape"][1] / r["umnn_elements"]
    umnn = f"{ratio(r['both'], 'UMNN') * share:.0f}×" if "UMNN" in r["both"] else "–"
    passes = [("Forward and backward", r["both"], umnn), ("Forward", r["forward"], "–")]
    return _table(
        [_shape(r["shape"]), "Ours", "eager", "compiled", "softmax", "UMNN, an element"],
        [
            [name, _time(t["ours"]), *(_times(t, n) for n in ("eager", "compiled", "softmax")), u]
            for name, t, u in passes
        ],
    )


def heads(records: list[Record]) -> str:
    return _table(
        [
            "Shape",
            "Forward",
            "As a multiple of softmax's time",
            "Forward and backward",
            "Full sort, eager",
        ],
        [
            [
                _shape(r["shape"]),
                _time(r["forward"]["ours"]),
                f"{1 / ratio(r['forward'], 'softmax'):.2f}",
                _time(r["both"]["ours"]),
                _times(r["both"], "eager"),
            ]
            for r in records
        ],
    )


def calibrator(records: list[Record]) -> str:
    return _table(
        ["Rows a call", *(str(r["rows"]) for r in records)],
        [
            [
                "µs a row",
                *(f"{r['forward']['ours']['seconds'] / r['rows'] * 1e6:.1f}" for r in records),
            ]
        ],
    )


def fit_cost(records: list[Record]) -> str:
    return _table(
        ["Logits", "Seconds", "MB added", "MB in the process"],
        [
            [
                _shape([r["rows"], r["width"]]) + ", streamed" * r["streamed"],
                r["seconds"],
                _megabytes(r["added_bytes"]),
                _megabytes(r["process_bytes"]),
            ]
            for r in records
        ],
    )


def quality(records: list[Record]) -> str:
    def cell(scores: Record | None) -> str:
        return f"{scores['nll']:.4f} ({scores['ece']:.1%})" if scores else "–"

    names = ("raw", "temperature", "probmetrics", "diag", "oi", "op")
    rows = [
        [
            f"{r['file']}, {_shape(r['shape'])}",
            *(cell(r.get(name)) for name in names),
            f"**{cell(r['auto'][0])}**",
            f"{r['auto'][0]['seconds']:.1f} / "
            + (f"{r['probmetrics']['seconds']:.1f}" if "probmetrics" in r else "–"),
        ]
        for r in records
    ]
    files = [r for r in records if not r["probabilities"]] or records
    summary = []
    for seed in range(len(files[0]["auto"])):
        full = [r["auto"][seed]["nll"] / r["temperature"]["nll"] for r in files]
        few = [
            r["few_rows"][seed]["auto"]["nll"] / r["few_rows"][seed]["temperature"]["nll"]
            for r in files
        ]
        changed = sum(
            r["auto"][seed]["changed"] + r["few_rows"][seed]["auto"]["changed"] for r in records
        )
        figures = [
            f"{f(ratios):.4f}" for ratios in (full, few) for f in (statistics.geometric_mean, max)
        ]
        summary.append([seed, *figures, changed])
    return (
        _table(["File", *names, "auto", "Seconds, auto / probmetrics"], rows)
        + f"\n\nThe NLL of `auto` over temperature's, on the {len(files)} files of logits:\n\n"
        + _table(
            [
                "Seed",
                "Geometric mean",
                "Worst file",
                "Mean at 200 rows",
                "Worst at 200 rows",
                "Predictions changed",
            ],
            summary,
        )
    )


def paper(records: list[Record]) -> str:
    rows = []
    for r in records:
        nll, ece = PAPER.get(r["method"], (None, None))
        chosen = ", ".join(f"{name} {value}" for name, value in r["settings"].items())
        theirs = f"{nll:.5f}" if nll else "–", f"{ece:.2f}" if ece else "–"
        ours = f"{r['brier']:.5f}", f"{r['classwise_ece']:.5f}", r["changed"], chosen
        rows.append(
            [r["method"], f"{r['nll']:.5f}", theirs[0], f"{100 * r['ece']:.2f}", theirs[1], *ours]
        )
    return _table(
        [
            "Method",
            "NLL",
            "Paper",
            "ECE %",
            "Paper",
            "Brier",
            "Classwise ECE",
            "Predictions changed",
            "Chosen",
        ],
        rows,
    )


def curves(records: list[Record]) -> str:
    sized = [r for r in records if "percent" in r]
    methods, percents = (
        list(dict.fromkeys(r[key] for r in sized)) for key in ("method", "percent")
    )
    rows = [
        [method, *(f"{r['nll']:.4f}" for r in sized if r["method"] == method)] for method in methods
    ]
    return _table(["Test NLL", *(f"{percent} %" for percent in percents)], rows)
