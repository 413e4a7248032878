"""The docs' samples and the examples run, and the docs' tables match the data file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import publish, rows
from order_calib.cli.main import main
from tests.samples import miscalibrated

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
SAMPLE = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", sorted(name for name in PAGES if SAMPLE.search(PAGES[name])))
def test_samples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["val_logits", "val_labels", "test_logits", "test_labels"]
    scope = dict(zip(names, [*miscalibrated(400, 10), *miscalibrated(400, 10, 1)], strict=True))
    np.savez("data.npz", **scope)
    for language, code in SAMPLE.findall(PAGES[name]):
        if language == "python":
            exec(code, scope)
        else:
            assert not any(main(line.split()[1:]) for line in code.splitlines())


def test_tables_are_those_of_the_data_file():
    results = json.loads((ROOT / "benchmarks" / "results" / "cpu.json").read_text())
    assert [
        name for name, text in PAGES.items() if publish.with_tables(text, results) != text
    ] == []


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        assert all((folder / target).exists() for target in re.findall(r"\]\(([\w./-]+)", text)), (
            name
        )


def example(name):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name], encoding="utf-8")


def test_the_demo_beats_temperature_and_keeps_the_predictions():
    printed = example("demo.py")
    row = re.search(r"^NLL +(.*)", printed, re.MULTILINE)[1]
    raw, temperature, ours = map(float, re.findall(r"(\S+) \[", row))
    assert ours < 0.8 * temperature < 0.8 * raw
    assert re.search(r"^Changed predictions +0 +0$", printed, re.MULTILINE)


def test_the_recipe_needs_no_later_fit_and_the_naive_way_does_harm():
    found = re.findall(r"^(.+?) +([\d.]+) +[\d.]+% +[\d.]+%$", example("end_to_end.py"), re.M)
    nll = {name: float(value) for name, value in found}
    recipes = [value for name, value in nll.items() if name.endswith("∘g")]
    assert len(recipes) == 4 and max(recipes) <= 1.03 * nll["g, then oc.fit"]
    assert nll["f∘g on the same rows"] > nll["g"]


def test_the_benchmark_refuses_a_wrong_contender(monkeypatch):
    monkeypatch.setattr(rows, "lean_formula", lambda x, m, dim: x * m)
    with pytest.raises(AssertionError, match="eager is wrong"):
        rows.run(rows.Case("", (4, 5)), torch.device("cpu"))
