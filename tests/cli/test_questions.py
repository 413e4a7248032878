"""Tables that could be read in two ways, of which one would be wrong in silence."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import order_calib as oc
from tests.cli.test_commands import LABELS, X, run  # noqa: F401  (a fixture)

# ruff: noqa: F811
Y = (LABELS == 0).long().numpy()
Q = X.double().softmax(1)[:, 0].numpy()
LOGIT, SPAM = np.log(Q / (1 - Q)), np.array(["ham", "spam"])[Y]
NLL = pytest.approx(oc.metrics.nll(Q, Y, probabilities=True))


def table(**columns):
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    return "t.csv"


def marked(prefix, classes):
    return {prefix + name: x for name, x in zip(classes, X.numpy().T, strict=True)}


def answers(error):
    return re.sub(r" \(.*?\)", "", error.partition(" Add ")[2]).strip().split(" or ")


def nll(run, line):
    return json.loads(run(f"evaluate {line} --json")[1])["before"]["nll"]


@pytest.mark.parametrize("other", ["amount", "score", "prob_0", "y"])
def test_no_other_column_stands_in_for_a_calibrators_one_score(run, other):
    run(f"fit {table(y_prob=Q, label=Y)} -o out")
    line = f"apply out {table(customer_id=range(200), **{other: Q})} -o a.csv"
    status, _, error = run(line)
    assert status == 1 and "'y_prob'" in error and "--score-columns" in error
    assert run(f"{line} --score-columns {other}")[0] == 0
    np.savetxt("t.csv", Q)
    assert run(line)[0] == 0


def test_a_confidence_under_a_half_is_not_that_of_the_likelier_of_two_classes(run):
    said = 1 * (Q > 0.5)
    positive, right = answers(run(f"evaluate {table(label=Y, prediction=said, confidence=Q)}")[2])
    assert nll(run, f"t.csv {positive}") == NLL
    assert "whether the prediction is right" in run(f"evaluate t.csv {right}")[1]
    assert nll(run, table(label=Y, prediction=said, confidence=np.maximum(Q, 1 - Q))) == NLL


def test_logits_and_probabilities_are_never_one_set(run):
    found = answers(run(f"evaluate {table(label=Y, logit=LOGIT, prob=Q)}")[2])
    assert [nll(run, f"t.csv {answer}") for answer in found] == [NLL, NLL]
    assert "mix logits and" in run("evaluate t.csv --score-columns logit,prob")[2]


@pytest.mark.parametrize("flag", ["", "--probabilities"])
def test_two_models_probabilities_are_told_to_choose(run, flag):
    error = run(f"evaluate {table(label=Y, prob_v1=Q, prob_v2=Q**2)} {flag}")[2]
    assert "--score-columns" in error and "--probabilities" not in error


def test_a_label_that_is_no_class_can_be_left_out(run):
    name = table(**marked("logit_", "012"), label=[-1, *LABELS[1:].tolist()])
    assert "--ignore-index -1" in run(f"evaluate {name}")[2]
    assert run(f"evaluate {name} --ignore-index -1")[0] == 0


def test_a_lone_score_is_for_the_class_in_its_name(run):
    assert nll(run, table(label=SPAM, prob_ham=1 - Q)) == NLL
    assert nll(run, table(label=SPAM, prob_spam=Q)) == NLL
    assert run("fit t.csv -o out")[0] == 0 and nll(run, "out t.csv") == NLL
    assert "--class-names 'ham,spam'" in run("evaluate t.csv --class-names spam,ham")[2]
    assert "--class-names '1,0'" in run(f"fit {table(label=Y, prob_0=1 - Q)} -o out")[2]
    assert nll(run, "t.csv --class-names 1,0") == NLL
    assert nll(run, f"{table(label=Y, logit_0=LOGIT)} --class-names 0,1") == NLL


@pytest.mark.parametrize("stored", ["", "logit_"])
@pytest.mark.parametrize(
    "classes", [("World", "sport", "tech"), ("x", "y", "z"), ("class_a", "p_value", "c"), "012"]
)
def test_class_names_have_no_mark_and_find_their_columns(run, classes, stored):
    columns = marked("logit_", classes)
    run(f"fit {table(**columns, y=LABELS)} -o out --method vector")
    assert oc.load("out").class_names == tuple(classes)
    if stored:
        oc.save(oc.fit(X, LABELS, method="vector", class_names=list(columns)), "out")
    name = table(y=LABELS, **dict(reversed(columns.items())))
    assert run(f"apply out {name} -o a.csv")[0] == 0
    np.testing.assert_allclose(pd.read_csv("a.csv")[list(columns)], oc.load("out")(X), atol=1e-5)


def test_labels_that_have_the_mark_keep_it_in_the_class_names(run):
    name = table(**marked("P", "123"), label=np.array(["P1", "P2", "P3"])[LABELS])
    run(f"fit {name} -o out --method temperature")
    assert oc.load("out").class_names == ("P1", "P2", "P3")


def test_columns_named_as_the_classes_do_not_displace_the_marked_ones(run):
    run(f"fit {table(**marked('logit_', 'abc'), label=LABELS)} -o out --method temperature")
    name = table(**marked("logit_", "abc"), a=Y, b=Y, c=Y)
    assert answers(run(f"apply out {name} -o a.csv")[2])[0].endswith("logit_a,logit_b,logit_c")
    assert not Path("a.csv").exists()


@pytest.mark.parametrize("score", [1 - Q, np.repeat([0.1, 0.9], 100)])
def test_an_audit_promises_nothing_for_a_score_that_is_no_better_than_chance(run, score):
    name = table(label=Y, prob=score)
    assert not json.loads(run(f"evaluate {name} --json")[1])["likely_to_help"]
    assert "no better than chance" in run(f"evaluate {name}")[1]
    assert "is likely to help" in run(f"evaluate {table(label=Y, prob=Q**8)}")[1]


@pytest.mark.parametrize("name", ["logprob", "log_prob", "avg_logprob", "Mean Log Probability"])
def test_a_lone_log_probability_is_no_log_odds(run, name):
    assert nll(run, table(**{name: np.log(Q)}, label=Y)) == NLL
    assert nll(run, "t.csv --probabilities") == NLL
    assert nll(run, "t.csv --logits") == pytest.approx(oc.metrics.nll(np.log(Q), Y))
    assert "logarithms of probabilities" in run("fit t.csv -o out")[1]
    assert nll(run, "out t.csv") == NLL
    run("apply out t.csv -o a.csv --proba")
    found = pd.read_csv("a.csv").iloc[:, 0]
    np.testing.assert_allclose(found, oc.fit(Q, Y, probabilities=True).predict_proba(Q), atol=1e-6)
    assert found.name.lower().endswith("prob") and "log" not in found.name.lower()
    error = run(f"evaluate {table(**{name: LOGIT}, label=Y)}")[2]
    assert "logarithms, by its name" in error and "--logits" in error


def test_log_probabilities_stand_alone_for_each_label_and_not_among_classes(run):
    logs = {"logprob_a": np.log(1 - Q), "logprob_b": np.log(Q)}
    assert nll(run, f"{table(**logs, y_a=1 - Y, y_b=Y)} --multilabel") == NLL
    assert nll(run, table(**logs, y=Y)) == NLL
    assert run("fit t.csv -o out")[0] == 0 and not oc.load("out").probabilities


def test_a_score_for_each_token_is_not_taken_for_classes(run):
    rows = pd.DataFrame({"logprob": np.log(Q), "label": Y})
    rows["logprobs"] = [[-0.5] * (2 + i % 3) for i in range(len(Y))]
    rows.to_parquet("t.parquet")
    assert nll(run, "t.parquet") == NLL
    rows.assign(label=LABELS.numpy(), prediction=np.where(Y, LABELS, 3)).to_parquet("t.parquet")
    assert nll(run, "t.parquet") == NLL
    pd.DataFrame(marked("", "abc")).assign(logprobs=rows.logprobs, y=LABELS.numpy()).to_parquet(
        "t.parquet"
    )
    assert nll(run, "t.parquet") == pytest.approx(oc.metrics.nll(X, LABELS))
    rows.rename(columns={"logprob": "sure"}).to_parquet("t.parquet")
    assert "which are the scores?" in run("evaluate t.parquet")[2]


@pytest.mark.parametrize("names", [None, ("ham", "spam")])
def test_the_column_of_one_score_is_stored_apart_from_its_classes(run, names):
    option = "--class-names ham,spam" if names else ""
    run(f"fit {table(svm=LOGIT, label=SPAM if names else Y)} -o out {option}")
    calibrator = oc.load("out")
    assert (calibrator.score_column, calibrator.class_names) == ("svm", names)
    assert oc.adapt(calibrator, 0.1).score_column == "svm"
    assert nll(run, f"out {table(mlp=-LOGIT, svm=LOGIT, label=SPAM if names else Y)}") == NLL


@pytest.mark.parametrize(
    ("column", "scores", "labels", "written"),
    [
        ("svm", LOGIT, Y, "svm"),
        ("logprob", np.log(Q), Y, "logit"),
        ("prob_spam", Q, SPAM, "logit_spam"),
    ],
)
def test_a_version_3_calibrator_finds_its_column_and_reads_it_as_it_was_fitted(
    run, column, scores, labels, written
):
    path = Path(__file__).parents[1] / "fixtures" / "v3" / f"column-{column}.safetensors"
    stored = oc.load(path)
    assert (stored.score_column, stored.class_names) == (column, (f"not {column}", column))
    name = table(other=LOGIT / 2, **{column: scores}, label=labels)
    assert run(f"apply {path} {name} -o a.csv")[0] == 0
    np.testing.assert_allclose(pd.read_csv("a.csv")[written], stored(scores))
    after = json.loads(run(f"evaluate {path} {name} --json")[1])["after"]["nll"]
    assert after == pytest.approx(oc.metrics.nll(stored(scores), Y))
