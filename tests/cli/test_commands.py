import csv
import json
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import order_calib as oc
from order_calib.cli import data
from order_calib.cli.main import main
from order_calib.runtime import backends
from tests.samples import miscalibrated

X, LABELS = miscalibrated(200, 3)
ARRAYS = {"logits": X.numpy(), "labels": LABELS.numpy()}
NAMES, HALVES = np.array(["a", "b", "c"]), (slice(100), slice(100, None))
NO_MEMORY = "There is not enough memory. Give the command fewer rows at a time."
TEMPERATURE = oc.fit(X, LABELS, method="temperature").report.temperature


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **ARRAYS)

    def call(line):
        status = main(shlex.split(line))
        return status, *capsys.readouterr()

    return call


def table(header="a,b,c,label", row="{0},{1},{2},{3}", **options):
    rows = [
        row.format(*x.tolist(), int(label), i, int(label == 0))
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
    "pt batches": lambda: written(
        torch.save, list(zip(X.split(64), LABELS.split(64), strict=True)), "d.pt"
    ),
    "pt two batches": lambda: written(
        torch.save, [{"logits": X[rows], "labels": LABELS[rows]} for rows in HALVES], "d.pt"
    ),
    "pt lists": lambda: written(
        torch.save, {"logits": X.split(100), "labels": LABELS.split(100)}, "d.pt"
    ),
    "labels from 1": lambda: saved(logits=X, labels=LABELS + 1),
    "named labels": lambda: saved(logits=X, labels=NAMES[LABELS], class_names=NAMES),
    "a labels file over the archive's": lambda: (
        np.save("labels.npy", LABELS) or saved(val_logits=X, val_labels=LABELS * 0) + " labels.npy"
    ),
    "csv": table,
    "a table, and an array of labels": lambda: (
        np.save("y.npy", LABELS)
        or table("a,b,c,n", "{0},{1},{2},{4}") + " y.npy --ignore-column -1"
    ),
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


@pytest.mark.parametrize("copies", [1, 4])
def test_fit_scores_only_examples_that_it_did_not_fit(run, monkeypatch, copies):
    weights = []
    for module, name in [(oc, "fit"), (oc.metrics, "compare")]:

        def spy(*args, real=getattr(module, name), **options):  # noqa: B008
            weights.append(options["sample_weight"])
            return real(*args, **options)

        monkeypatch.setattr(module, name, spy)
    name = saved(logits=X.repeat(copies, 1), labels=LABELS.repeat(copies))
    assert "Temperature   " in run(f"fit {name} -o out --method temperature")[1]
    fitted_on, scored_on = (w.view(copies, -1).any(0) for w in weights[1:])
    assert abs(scored_on.sum() - 40) <= 5 * (copies > 1) and torch.equal(fitted_on, ~scored_on)


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("one_score", [False, True])
def test_the_temperature_row_is_temperature_scaling(run, kind, one_score):
    x, labels = (X[:, 0] - X[:, 1], LABELS == 0) if one_score else (X, LABELS)
    if kind == "probs":
        x = x.double().sigmoid() if one_score else x.double().softmax(1)
    run(f"fit {saved(**{kind: x}, labels=labels)} -o out")
    scaled = oc.fit(x, labels, method="temperature", probabilities=kind == "probs")(x)
    found = json.loads(run("evaluate out bad.npz --json")[1])["temperature"]["nll"]
    assert found == pytest.approx(oc.metrics.nll(scaled, labels), rel=1e-4)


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
    for name in ("a.npy --proba", "a.npz", "a.csv", "B.NPY"):
        assert run(f"apply out data.npz -o {name}")[0] == 0
    np.testing.assert_array_equal(np.load("a.npy"), calibrator.predict_proba(X))
    np.testing.assert_array_equal(np.load("B.NPY"), calibrator(X))
    np.testing.assert_array_equal(np.load("a.npz")["logits"], calibrator(X))
    text = np.loadtxt("a.csv", np.float32, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(text, np.column_stack([calibrator(X), LABELS]))


def test_apply_keeps_every_row_and_cell_and_text_stays_text(run):
    run(f"fit {table()} -o out --method temperature")
    ids = ["007", "=1+1", "-5", "@home", "'+x", " NA", "1e3", 'é, "x"']
    rows = [[name, *x.tolist(), "1.50"] for name, x in zip(ids, X, strict=False)]
    rows.insert(2, [""] * 5)
    with open("new.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "a", "b", "c", "=weight"], *rows])
    for line in ("new.csv -o once.csv", "once.csv -o twice.csv"):
        assert run(f"apply out {line} --score-columns a,b,c")[0] == 0
    once, twice = (
        list(csv.reader(Path(n).read_text("utf-8").splitlines())) for n in ("once.csv", "twice.csv")
    )
    kept = ["id", "007", "'=1+1", "", "-5", "'@home", "'+x", " NA", "1e3", 'é, "x"']
    assert [row[0] for row in once] == [row[0] for row in twice] == kept
    assert [row[4] for row in once[:5]] == ["'=weight", "1.50", "1.50", "", "1.50"]
    assert list(map(float, once[4][1:4])) == pytest.approx(
        oc.load("out")(X[2:3])[0].tolist(), abs=1e-5
    )
    assert "line 4 is empty" in run("apply out new.csv -o a.npy --score-columns a,b,c")[2]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.parquet", "a.npz"])
def test_what_apply_writes_can_be_read_again(run, name):
    run(f"fit {table()} -o out --method temperature")
    table("file;a;b;c;label", "f{4};{0};{1};{2};{3}")
    Path("data.csv").write_text(Path("data.csv").read_text().replace(".", ","))
    run(f"apply out data.csv -o {name}")
    split = data.read(Path(name))[""]
    torch.testing.assert_close(split.scores, oc.load("out")(X.double()))
    assert split.labels.tolist() == LABELS.tolist() and split.read_as["not used"] == ["file"]


def test_a_calibrator_finds_its_columns_by_name(run):
    run(f"fit {table()} -o out --method vector")
    assert oc.load("out").class_names == ("a", "b", "c")
    run(f"apply out {table('C,loss,a,b', '{2},0.{4},{0},{1}')} -o a.csv")
    found = np.loadtxt("a.csv", delimiter=",", skiprows=1, usecols=(2, 3, 0))
    np.testing.assert_allclose(found, oc.load("out")(X.double()))
    assert "calibrator has 'a', 'b', 'c'" in run(f"apply out {table('a,b,d,y')} -o a.csv")[2]


def test_one_score_is_found_again_among_other_columns(run):
    Path("one.csv").write_text(
        "\n".join(
            ["age,svm,y", *(f"{x[1]},{x[0]},{y == 0}" for x, y in zip(X, LABELS, strict=True))]
        )
    )
    run("fit one.csv -o out --score-columns svm")
    found = json.loads(run("evaluate out one.csv --json")[1])
    assert found["read"]["scores"] == ["svm"]
    assert found["before"]["nll"] == pytest.approx(oc.metrics.nll(X[:, 0], LABELS == 0))


def test_options_reach_the_fit(run):
    labels, groups = (torch.rand(X.shape) < X.sigmoid()).long(), torch.arange(200) // 2
    name = saved(logits=X, labels=labels, groups=groups)
    assert (
        run(f"fit {name} -o out --multilabel --keep-predictions --max-rows 150 --plot a.png")[0]
        == 0
    )
    expected = oc.fit(
        X, labels, groups=groups, multilabel=True, keep_predictions=True, max_rows=150
    )
    assert oc.load("out").report == expected.report
    assert run(f"apply out {name} -o a.csv --proba")[0] == 0
    found = np.loadtxt("a.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(found[:, :6], np.c_[expected.predict_proba(X), labels], atol=1e-6)


def test_a_calibrator_of_class_1_is_not_given_a_confidence(run):
    run(f"fit {table('confidence,label', '0.{4},{5}')} -o out")
    name = table("confidence,label,prediction", "0.{4},{5},1")
    assert json.loads(run(f"evaluate out {name} --json")[1])["read"]["not_used"] == ["prediction"]


def test_logits_that_look_like_probabilities(run):
    name = saved(logits=X.softmax(1), labels=LABELS)
    assert run(f"fit {name} -o out --logits")[0] == run(f"evaluate out {name} --logits")[0] == 0
    assert not oc.load("out").probabilities


def test_probabilities_are_known_by_their_name_and_percentages_are_refused(run):
    def save(name, header, values):
        np.savetxt(name, np.c_[values, LABELS], delimiter=",", header=header, comments="")

    save("p.csv", "prob_0,prob_1,prob_2,label", X.softmax(1))
    assert run("fit p.csv -o out --method temperature")[0] == 0 and oc.load("out").probabilities
    for header in ("prob_0,prob_1,prob_2,label", "a,b,c,label"):
        save("percent.csv", header, 100 * X.softmax(1))
        assert "percentages" in run("fit percent.csv -o out")[2]


@pytest.mark.parametrize("command", ["fit {} -o new", "evaluate {}", "evaluate out {}"])
def test_a_table_whose_labels_are_all_blank_has_no_rows(run, command):
    run("fit data.npz -o out --method temperature")
    name = table("logit_0,logit_1,logit_2,label", "{0},{1},{2},")
    status, _, message = run(command.format(name))
    assert status == 1 and "no rows" in message and "unlabelled" in message


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("svm,mlp,label", "{0},{1},{5}"),
        ("a b,c's,-d,label", "{0},{1},{2},{5}"),
        ("score,weight,label", "{0},{4},{5}"),
        ("score,group,label", "{0},g{4},{5}"),
        ("score,label,target", "{0},{5},{5}"),
        (",".join(f"z{i}" for i in range(20)) + ",label", "{0}," * 20 + "{5}"),
    ],
)
def test_each_answer_to_a_question_can_be_pasted(run, header, row):
    status, _, question = run(f"evaluate {table(header, row)}")
    answers = re.sub(r" \(.*?\)", "", question.partition(" Add ")[2]).split(" or ")
    assert status == 1 and len(answers) > 1
    for answer in answers:
        assert run(f"evaluate data.csv {answer}")[::2] == (0, "")


@pytest.mark.parametrize("heat", [1, 3])
def test_an_audit_says_whether_calibration_will_help(run, heat):
    generator = torch.Generator().manual_seed(0)
    x = 2 * torch.randn(1000, 4, generator=generator)
    labels = torch.multinomial(x.softmax(1), 1, generator=generator)[:, 0]
    name = saved(logits=heat * x, labels=labels)
    found = json.loads(run(f"evaluate {name} --json --plot a.png")[1])
    assert found["likely_to_help"] == (heat == 3) and "after" not in found
    assert found["before"]["ece"] == pytest.approx(oc.metrics.ece(heat * x, labels))
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    np.save("x.npy", heat * x), np.save("y.npy", labels)
    printed = run("evaluate x.npy --ignore-index 9 y.npy")[1]
    assert "if calibrated" in printed and ("is likely to help" in printed) == (heat == 3)


@pytest.mark.parametrize("calibrator", ["", "out"])
@pytest.mark.parametrize("archive", [False, True])
def test_each_segment_is_scored_on_its_own(run, calibrator, archive):
    run("fit data.npz -o out --method temperature")
    name = table("a,b,c,label,group", "{0},{1},{2},{3},{5}")
    name = saved(**ARRAYS, group=1 * (LABELS == 0)) if archive else name
    found = json.loads(run(f"evaluate {calibrator} --by group {name} --json")[1])["comparison"]
    for value in (0, 1):
        rows, own = (LABELS == 0) == value, found["segments"][str(value)]["metrics"]
        assert own["Before"]["nll"]["value"] == pytest.approx(oc.metrics.nll(X[rows], LABELS[rows]))
        assert ("After" in own) == bool(calibrator)


def test_a_table_of_confidences_is_audited_fitted_and_applied(run):
    confidence, said = X.double().softmax(1).max(1)
    header = "label,prediction,confidence"
    np.savetxt("t.csv", np.c_[LABELS, said, confidence], delimiter=",", header=header, comments="")
    nll = pytest.approx(oc.metrics.nll(confidence, said == LABELS, probabilities=True))
    assert json.loads(run("evaluate t.csv --json")[1])["before"]["nll"] == nll
    assert "whether the prediction is right" in run("fit t.csv -o out")[1]
    assert json.loads(run("evaluate out t.csv --json")[1])["before"]["nll"] == nll
    run("apply out t.csv -o a.csv --proba")
    assert Path("a.csv").read_text().startswith(header)
    found = np.loadtxt("a.csv", delimiter=",", skiprows=1)[:, 2]
    np.testing.assert_allclose(found, oc.load("out").predict_proba(confidence))
    run("apply out t.csv -o a.csv")
    assert Path("a.csv").read_text().startswith("label,prediction,logit_confidence")


def cut_short():
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    return "cut.npz"


def saved(**arrays):
    np.savez("bad.npz", **arrays)
    return "bad.npz"


def split_archive(val, test, kind="logits"):
    return saved(val_logits=val, val_labels=LABELS, test_labels=LABELS, **{f"test_{kind}": test})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda: "fit missing.npz -o out", "no file missing.npz"),
        (lambda: f"fit {cut_short()} -o out", "cut short"),
        (lambda: f"fit {saved(x=X)} -o out", "needs arrays named logits"),
        (lambda: f"fit {saved(logits=X)} -o out", "no labels"),
        (lambda: f"fit {saved(logits=X, labels=LABELS * 2)} -o out", "has the label '4'"),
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
        (
            lambda: f"fit {written(torch.save, list(X), 'd.pt')} -o out",
            "has no labels",
        ),
        (
            lambda: f"fit {table(row='{0},{1},inf,{3}')} -o out",
            "data.csv: line 2 holds NaN or +inf",
        ),
        (lambda: f"fit {split_archive(X, X)} data.npz -o out", "could belong to either"),
        (
            lambda: f"fit {split_archive(X, X.softmax(1), 'probs')} -o out",
            "'test_probs' in bad.npz holds probabilities",
        ),
        (
            lambda: f"fit {split_archive(X, X.softmax(1))} -o out",
            "suggests that these are probabilities",
        ),
        (
            lambda: f"fit {split_archive(X.softmax(1), X)} -o out --probabilities",
            "same kind as 'val_logits'",
        ),
        (
            lambda: f"apply out {saved(logits=X.softmax(1))} -o a.npy",
            "suggests that these are probabilities",
        ),
        (lambda: f"evaluate out {saved(logits=X.softmax(1), labels=LABELS)}", "--logits"),
        (lambda: Path("out").chmod(0o444) or "fit data.npz -o out", "out: it is read-only"),
        (
            lambda: (
                f"fit {saved(logits=torch.cat([X, X[:, :1] - 9], 1), labels=LABELS + 1)} -o out"
            ),
            "count from 1",
        ),
        (lambda: "fit data.npz -o data.npz", "would be overwritten"),
        (lambda: f"fit data.npz -o {table()}", "is not a calibrator"),
        (lambda: "fit data.npz -o nowhere/out", "no folder"),
        (lambda: "fit data.npz -o out --plot out.txt", ".png"),
        (lambda: "apply out data.npz -o data.npz", "would be overwritten"),
        (lambda: f"apply out {saved(logits=X[:, :2])} -o a.npy", "3 classes"),
        (lambda: f"apply out {saved(logits=X * torch.nan)} -o a.npy", "bad.npz: row 0 holds NaN"),
        (lambda: "apply data.npz out -o a.npy", "not a safetensors file"),
        (lambda: "evaluate data.npz --by region", "nothing that --by names"),
        (lambda: "fit data.npz -o out --weight-column w", "nothing that --weight-column names"),
        (
            lambda: f"fit {table('a,b,c,y,w', '{0},{1},{2},{3},-1')} -o out --weight-column w",
            "line 2 has a sample weight that is negative",
        ),
        (lambda: "apply out data.npz -o a.jsonl", "must end in .npy"),
        (lambda: f"fit {saved(logits=X, labels=1 * (X > 0))} -o out", "pass --multilabel."),
        (lambda: f"fit {saved(logits=X.T, labels=LABELS * 0)} -o out", "Check that --dim names"),
        (
            lambda: f"fit {saved(logits=X.where(X < 0, -torch.inf) - 1, labels=LABELS)} -o out",
            "bad.npz: row ",
        ),
        (lambda: "export out -o model.bin", "must end in .onnx"),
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


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted."),
        (MemoryError(), 1, f"error: {NO_MEMORY}"),
        (OSError(28, "No space left", ".draft"), 1, "error: Cannot write a.npy: No space left."),
    ],
)
def test_a_write_that_stops_gives_one_line_and_leaves_the_old_file(
    run, monkeypatch, error, status, message
):
    def stop(file, _):
        file.write_bytes(b"half")
        raise error

    run("fit data.npz -o out --method temperature")
    Path("a.npy").write_text("old")
    monkeypatch.setattr(np, "save", stop)
    assert run("apply out data.npz -o a.npy") == (status, "", f"order-calib: {message}\n")
    assert Path("a.npy").read_text() == "old" and len(list(Path().iterdir())) == 3


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60), lambda: np.empty(2**59)])
@pytest.mark.parametrize("step", [(np, "load"), (oc, "fit")])
def test_running_out_of_memory_gives_one_line(run, monkeypatch, allocate, step):
    monkeypatch.setattr(*step, lambda *args, **options: allocate())
    assert run("fit data.npz -o out") == (1, "", f"order-calib: error: {NO_MEMORY}\n")


def test_a_name_in_an_error_is_left_as_it_is(run):
    error = run("fit data.npz -o max_rows=ignore_index/out")[2]
    assert "Cannot write max_rows=ignore_index/out" in error


def test_the_reports_notes_name_the_commands_options(run):
    x, labels = miscalibrated(3000, 3)
    printed = run(f"fit {saved(logits=x + 3 * torch.arange(3), labels=labels)} -o a --max-rows 999")
    assert "--no-keep-predictions" in printed[1] and "--max-rows" in printed[1]


def test_json_has_no_infinity(run):
    sure = torch.eye(3)[X.argmax(1)]
    run(f"fit {saved(probs=sure, labels=LABELS)} -o out --method temperature")
    printed = run("evaluate out bad.npz --json")[1]
    assert json.loads(printed, parse_constant=pytest.fail)["before"]["nll"] is None


def test_only_a_table_imports_pyarrow():
    code = "import sys, order_calib.cli.main; sys.exit('pyarrow' in sys.modules)"
    subprocess.check_call([sys.executable, "-c", code])


# Each is a module that makes the command say when it has reached some point, and wait there.
WAITS = {
    "start-up": ("torch.py", "import time; print(flush=True); time.sleep(60)"),
    "writing": (
        "sitecustomize.py",
        "import numpy, time\n"
        "def save(path, _): path.write_text('half'); print(flush=True); time.sleep(60)\n"
        "numpy.save = save",
    ),
}


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", WAITS)
def test_a_signal_prints_one_line_and_leaves_no_file(run, tmp_path_factory, moment, number):
    run("fit data.npz -o out --method temperature")
    modules, (name, code) = tmp_path_factory.mktemp("modules"), WAITS[moment]
    (modules / name).write_text(code)
    paths = os.pathsep.join([str(modules), str(Path(oc.__file__).parents[1])])
    with subprocess.Popen(
        [sys.executable, "-m", "order_calib", "apply", "out", "data.npz", "-o", "a.npy"],
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.stderr.read() == b"order-calib: interrupted.\n"
        assert process.wait() == 128 + number
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "out"]


def test_check_passes_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "order_calib", "check", "--json"])
    assert json.loads(printed)["passed"]


def test_check_notices_wrong_kernels(run, monkeypatch):
    class Idle:
        def __getattr__(self, name):
            return lambda *args: 0

    monkeypatch.setattr(backends, "available", lambda: [backends.Backend("idle", Idle())])
    status, out, _ = run("check")
    assert status == 1 and out.endswith("FAILED.\n")


@pytest.mark.parametrize(
    ("header", "fitted", "flag", "expected"),
    [
        ("logit_a,logit_b,logit_c", "", "--proba", "prob_a,prob_b,prob_c"),
        ("Logits[0],Logits[1],Logits[2]", "", "", "Logits[0],Logits[1],Logits[2]"),
        ("a_prob,b_prob,c_prob", "--logits", "--logits", "a_logit,b_logit,c_logit"),
        ("a,b,c", "", "--proba", "prob_a,prob_b,prob_c"),
        ("a,b,c", "", "", "a,b,c"),
    ],
)
def test_a_columns_name_says_what_it_now_holds(run, header, fitted, flag, expected):
    name = table(f"{header},label")
    assert run(f"fit {name} -o out --method temperature {fitted}")[0] == 0
    assert run(f"apply out {name} -o a.csv {flag}")[0] == 0
    assert Path("a.csv").read_text().splitlines()[0] == f"{expected},label"


def test_logits_never_stand_under_the_name_of_probabilities(run):
    name = table("score,logit,label", "0.{4},x,{5}")
    run(f"fit {name} -o out --probabilities")
    for flag, header in [("", "logit_new,logit,label"), ("--proba", "score,logit,label")]:
        run(f"apply out {name} -o a.csv {flag}")
        assert Path("a.csv").read_text().splitlines()[0] == header
