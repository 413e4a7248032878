"""The parts of a Markdown table of results."""

from collections.abc import Iterable, Sequence

from benchmarks.measure import Record


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def shape(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes))


def time(timing: Record) -> str:
    seconds = timing["seconds"]
    value = (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.{2 if seconds < 0.1 else 0}f} ms"
    )
    return f"{value} ±{timing['spread'] / 2:.0%}"


def megabytes(*sizes: int) -> str:
    return " / ".join(f"{size / 1e6:.{1 if size < 1e8 else 0}f}" for size in sizes)


def ratio(timings: Record, *names: str) -> float:
    """How many times ours the fastest of `names` takes."""
    return min(timings[name]["seconds"] for name in names) / timings["ours"]["seconds"]


def times(timings: Record, *names: str) -> str:
    if not all(name in timings for name in names):
        return "–"
    value = ratio(timings, *names)
    return f"{value:.2f}×" if value < 3 else f"{value:.1f}×"
