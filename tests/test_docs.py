"""The docs' samples and the examples run, and the docs' tables match the data file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import order_calib as oc
from benchmarks import publish, rows
from order_calib.cli.main import main
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.reference.rank_slopes import Sizes, Weights
from tests.samples import miscalibrated

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
SAMPLE = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def tiny_models():
    """Folders under the names of the real models, so that nothing is downloaded, and their data."""
    from tests.integrations import test_transformers as tiny

    for name, model in [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tiny.classifier()),
        ("distilbert/distilgpt2", tiny.language_model()),
    ]:
        model.save_pretrained(name)
        tiny.tokenizer().save_pretrained(name)
    tokens = torch.randint(len(tiny.WORDS), (20, 8))
    return {"loader": [{"input_ids": tokens, "labels": tokens[:, 0]}], "passages": [tokens]}


@pytest.mark.parametrize("name", sorted(name for name in PAGES if SAMPLE.search(PAGES[name])))
def test_samples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["val_logits", "val_labels", "test_logits", "test_labels"]
    scope = dict(zip(names, [*miscalibrated(400, 10), *miscalibrated(400, 10, 1)], strict=True))
    np.savez("data.npz", **scope)
    if name == "transformers.md":
        scope |= tiny_models()
    torch.manual_seed(0)
    for language, code in SAMPLE.findall(PAGES[name]):
        if language == "python":
            exec(code, scope)
        else:
            assert not any(main(line.split()[1:]) for line in code.splitlines())
    assert not list(tmp_path.glob("*.onnx.data"))


def test_tables_are_those_of_the_data_file():
    results = json.loads((ROOT / "benchmarks" / "results" / "cpu.json").read_text())
    assert [
        name for name, text in PAGES.items() if publish.with_tables(text, results) != text
    ] == []


def test_links_lead_to_a_file_and_a_heading():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for file, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", SAMPLE.sub("", text)):
            target = folder / (file or name)
            assert target.exists(), (name, file)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert heading in anchors, (name, file, heading)


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"`(\w+)", PAGES["api.md"]))
    assert {*oc.__all__, *oc.nn.__all__} - listed == {"nn"}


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


def test_the_worked_row_of_the_default_map():
    module = RankSlopes(4, None, Sizes(3, 1, 1, 0), False).requires_grad_(False)
    module.knots.copy_(torch.tensor([0, 1, 2, 3, 1]))
    weights = Weights.unpack(module.weights, module.sizes)
    weights.log_slope.fill_(np.log(0.5)), weights.leak.fill_(1)
    weights.row_edges[0], weights.gap_edges[0] = torch.tensor([[0.5, 1], [0.7, 1.4]])
    weights.basis[0, 0], weights.row_weights[0, 0], weights.gap_weights[0] = 1, -0.4, 0.5
    results = module(torch.tensor([6.0, 2, 1, -1]))[1:].tolist()
    assert all(f"| {result:.2f} |\n" in PAGES["method.md"] for result in results)
