import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import order_calib as oc
from order_calib.cli.check import run_check
from order_calib.cli.main import main
from tests.samples import miscalibrated

X, LABELS = miscalibrated(200, 3)
ARRAYS = {"logits": X.numpy(), "labels": LABELS.numpy()}
TEMPERATURE = oc.fit(X, LABELS, method="temperature").report.temperature


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **ARRAYS)

    def call(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return call


def table(header="a,b,c,label", row="{0},{1},{2},{3}", **options):
    rows = [
        row.format(*x.tolist(), int(label), i)
        for i, (x, label) in enumerate(zip(X, LABELS, strict=True))
    ]
    Path("data.csv").write_text("\n".join([header, *rows, ""]), **options)
    return "data.csv"


def written(write, content, name):
    write(content, name)
    return name


FORMS = {
    "npz": lambda: "data.npz",
    "npy pair": lambda: (
        [np.save(name, array) for name, array in ARRAYS.items()] and "logits.npy labels.npy"
    ),
    "safetensors": lambda: written(
        safetensors.torch.save_file, {"logits": X, "labels": LABELS}, "d.safetensors"
    ),
    "pt": lambda: written(
        torch.save, {"logits": X.clone().requires_grad_(), "labels": LABELS}, "d.pt"
    ),
    "pt pair": lambda: written(torch.save, (X, LABELS), "d.pt"),
    "csv": table,
    "from Excel": lambda: table(
        "Label;a;b;c", "{3};{0};{1};{2}\n;;;", encoding="utf-8-sig", newline="\r\n"
    ),
    "from pandas": lambda: table(",0,1,2,label", "{4},{0},{1},{2},{3}.0"),
    "quoted": lambda: table('"a", "b", "c", "y"', '"{0}", "{1}", "{2}", "{3}"'),
    "numbered out of order": lambda: table("z10,z2,z1,label", "{2},{1},{0},{3}"),
    "no header": lambda: table("") + " --label-column -1",
    "other columns": lambda: (
        table("file,a,b,c,truth", "f{4}.png,{0},{1},{2},{3}")
        + " --label-column truth --ignore-column file"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_fit(run, form):
    status, out, err = run(f"fit {FORMS[form]()} -o out --method temperature --json")
    assert (status, err) == (0, "")
    assert json.loads(out)["report"]["temperature"] == pytest.approx(TEMPERATURE)
    assert oc.load("out").report.rows == 200


def test_fit_scores_only_rows_that_it_did_not_fit(run, monkeypatch):
    calls, real_fit, real_update = [], oc.fit, oc.metrics.Accumulator.update
    monkeypatch.setattr(
        oc, "fit", lambda *a, **k: calls.append(k["sample_weight"]) or real_fit(*a, **k)
    )
    monkeypatch.setattr(
        oc.metrics.Accumulator, "update", lambda *a: calls.append(a[3]) or real_update(*a)
    )
    assert "Before" in run("fit data.npz -o out --method temperature")[1]
    _, fitted_on, *scored_on = calls
    assert all(weights.sum() == 40 and not (weights * fitted_on).any() for weights in scored_on)


def test_a_file_with_splits_is_fitted_on_one_and_scored_on_the_other(run):
    p = X.double().softmax(1)
    np.savez(
        "split.npz",
        val_probs=p[:150],
        val_labels=LABELS[:150],
        test_probs=p[150:],
        test_labels=LABELS[150:],
    )
    fitted = json.loads(run("fit split.npz -o out --method oi --json --plot out.png")[1])
    assert fitted["report"]["rows"] == 150
    assert fitted["before"]["nll"] == pytest.approx(oc.metrics.nll(X[150:], LABELS[150:]))
    assert json.loads(run("evaluate out split.npz --json")[1])["after"] == fitted["after"]
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_apply(run):
    run("fit data.npz -o out --method temperature")
    calibrator = oc.load("out")
    for name in ("a.npy --proba", "a.npz", "a.csv"):
        assert run(f"apply out data.npz -o {name}")[0] == 0
    np.testing.assert_array_equal(np.load("a.npy"), calibrator.predict_proba(X))
    np.testing.assert_array_equal(np.load("a.npz")["logits"], calibrator(X))
    text = np.loadtxt("a.csv", np.float32, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(text, np.column_stack([calibrator(X), LABELS]))


def cut_short():
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    return "cut.npz"


def saved(**arrays):
    np.savez("bad.npz", **arrays)
    return "bad.npz"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda: "fit missing.npz -o out", "no file missing.npz"),
        (lambda: f"fit {cut_short()} -o out", "cut short"),
        (lambda: f"fit {saved(x=X)} -o out", "needs arrays named logits"),
        (lambda: f"fit {saved(logits=X)} -o out", "no labels"),
        (lambda: f"fit {saved(logits=X, labels=LABELS + 1)} -o out", "has the label 3"),
        (lambda: f"fit {saved(logits=X.softmax(1), labels=LABELS)} -o out", "--probabilities"),
        (lambda: f"fit {saved(logits=np.array([{}]))} -o out", "numpy.savez"),
        (
            lambda: (
                f"fit {written(lambda c, n: Path(n).write_bytes(pickle.dumps(c)), X, 'd.pkl')} -o "
                "out"
            ),
            "numpy.savez",
        ),
        (lambda: f"fit {written(torch.save, ARRAYS, 'd.pt')} -o out", "numpy.savez"),
        (lambda: f"fit {table(row='{0},{1},,{3}')} -o out", "line 2 has '' in column 'c'"),
        (lambda: f"fit {table(row='{0},{1},{3}')} -o out", "line 2 has 3 cells"),
        (
            lambda: f"fit {table('a,b,c,n,label', '{0},{1},{2},{4},{3}')} -o out",
            "'n' holds only whole numbers",
        ),
        (lambda: f"fit {table(encoding='utf-16')} -o out", "not UTF-8"),
        (lambda: "fit data.npz -o data.npz", "would be overwritten"),
        (lambda: f"fit data.npz -o {table()}", "is not a calibrator"),
        (lambda: "fit data.npz -o nowhere/out", "no folder"),
        (lambda: "fit data.npz -o out --plot out.txt", ".png"),
        (lambda: "apply out data.npz -o data.npz", "would be overwritten"),
        (lambda: f"apply out {saved(logits=X[:, :2])} -o a.npy", "3 classes"),
        (lambda: f"apply out {saved(logits=X * torch.nan)} -o a.npy", "Row 0 holds NaN"),
        (lambda: "evaluate data.npz out", "not a safetensors file"),
    ],
)
def test_a_mistake_gives_one_line_and_overwrites_nothing(run, line, message):
    oc.save(oc.fit(X, LABELS, method="temperature"), "out")
    line = line()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_check_passes_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "order_calib", "check", "--json"])
    assert json.loads(printed)["passed"]


def test_check_notices_wrong_kernels():
    class Idle:
        def __getattr__(self, name):
            return lambda *args: 0

    assert not run_check([oc.backends.Backend("idle", Idle())])["passed"]
