"""A table as people save it gives the clean table's rows, or a message that names the cause."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from order_calib.cli import data
from order_calib.cli.split import Request

RANDOM = np.random.default_rng(0)
Y = np.arange(90) % 3
Y = RANDOM.permutation(Y)
X = (RANDOM.normal(size=(90, 3)) + 3 * np.eye(3)[Y]).round(3)
CLASSES = np.array(["plane", "car", "bird"])
SCORES = pd.DataFrame(X, columns=CLASSES)
CLEAN = SCORES.assign(label=Y)
IDS = [f"img{i}" for i in range(90)]
SHUFFLED = pd.DataFrame({"id": IDS, "label": Y}).sample(frac=1, random_state=0)
P = np.exp(X) / np.exp(X).sum(1, keepdims=True)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(scores, labels=None, **options):
        for name, content in [("scores.csv", scores), ("labels.csv", labels)]:
            content = csv(content) if isinstance(content, pd.DataFrame | pd.Series) else content
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content or b"")
        request = Request(labels=None if labels is None else Path("labels.csv"), **options)
        return data.read(Path("scores.csv"), request)[""]

    return call


def csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def named(*names, frame=CLEAN):
    return frame.set_axis(names, axis=1)


def savetxt(array, **options):
    np.savetxt(file := io.StringIO(), array, **options)
    return file.getvalue()


def with_line(number, line, text=None):
    lines = (text or csv()).split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def case(*files, **options):
    return files, options


SAME = {
    "clean": case(CLEAN),
    "class names": case(CLEAN.assign(label=CLASSES[Y])),
    "names in another case": case(CLEAN.assign(label=[f" {c.upper()} " for c in CLASSES[Y]])),
    "names in marked columns": case(SCORES.add_prefix("logit_").assign(label=CLASSES[Y])),
    "names by option": case(
        named("z0", "z1", "z2", "y").assign(y=CLASSES[Y]), class_names=[*CLASSES]
    ),
    "joined accents": case(
        named("é", "b", "c", "label").assign(label=np.array(["e\u0301", "b", "c"])[Y])
    ),
    "a class named NA": case(
        named("NA", "None", "c", "label").assign(label=np.array(["NA", "None", "c"])[Y])
    ),
    "classes named x, y and z": case(named("x", "y", "z", "label")),
    "classes named by numbers": case(named(3, 5, 8, "label").assign(label=np.array([3, 5, 8])[Y])),
    "numbers over named labels": case(
        named(0, 1, 2, "label").assign(label=CLASSES[Y]), class_names=[*CLASSES]
    ),
    "labels from 1": case(CLEAN.assign(label=Y + 1)),
    "labels with a point": case(CLEAN.assign(label=Y * 1.0)),
    "semicolons and decimal commas": case(csv(sep=";", decimal=",")),
    "tabs and decimal commas": case(csv(sep="\t", decimal=",")),
    "quoted decimal commas": case(csv(decimal=",")),
    "UTF-16": case(csv(sep="\t", lineterminator="\r\n").encode("utf-16")),
    "UTF-8 with a mark": case(csv(CLEAN[["label", *CLASSES]]).encode("utf-8-sig")),
    "a named encoding": case(
        csv(named("é", "b", "c", "label")).encode("cp1252"), encoding="cp1252"
    ),
    "old line ends": case(csv(lineterminator="\r")),
    "typographic minus": case(csv().replace("-", "−")),
    "a title": case("Validation scores, run 2\n\n" + csv()),
    "a padded title": case("Scores,,,\nRows:,90,,\n,,,\n" + csv()),
    "a separator line": case("sep=;\n" + csv(sep=";")),
    "names over names": case("scores,scores,scores,truth\n" + csv()),
    "savetxt": case(savetxt(CLEAN), label_column=["-1"]),
    "savetxt with a header": case(savetxt(CLEAN, fmt="%9.3f", header="a b c label")),
    "savetxt in two files": case(savetxt(X), savetxt(Y)),
    "R's names of rows": case(csv(CLEAN.set_axis(IDS), index=True, index_label=False, sep=" ")),
    "a separator at each end": case(csv(lineterminator=",\n")),
    "a separator after rows": case(csv(lineterminator=",\n").replace("label,", "label")),
    "spaces": case(csv().replace(",", " , ")),
    "empty rows": case(with_line(2, "", with_line(5, ",,,", with_line(9, "  "))) + ",,,\n\n"),
    "text": case(CLEAN.assign(note=['a, "b"; 1 2 3\nc', "42", "x"] * 30, day="2024-01-02")),
    "long text": case(CLEAN.assign(note=["x" * 200_000, *IDS[1:]])),
    "brackets out of order": case(
        named("logit[1]", "logit[2]", "logit[10]", "y").iloc[:, [2, 0, 1, 3]]
    ),
    "suffixes out of order": case(named("c0_z", "c1_z", "c2_z", "y").iloc[:, [2, 0, 1, 3]]),
    "marked among others": case(
        named("logit_0", "logit_1", "logit_2", "y").assign(loss=P[:, 0], epoch=3)
    ),
    "named by the user": case(
        CLEAN.iloc[:, ::-1].assign(loss=P[:, 0]), score_columns=["plane,car", "bird"]
    ),
    "named by a pattern": case(CLEAN.assign(id=range(90), note="x"), score_columns=["*"]),
    "known to the calibrator": case(
        CLEAN.iloc[:, ::-1].assign(loss=P[:, 0]), known_columns=CLASSES.tolist()
    ),
    "joined on ids": case(SCORES.assign(id=IDS), SHUFFLED),
    "joined on any shared name": case(
        SCORES.assign(image=IDS), named("Image", "label", frame=SHUFFLED)
    ),
    "joined on other names": case(SCORES.assign(file=IDS), named("name", "label", frame=SHUFFLED)),
    "joined with named labels": case(
        SCORES.assign(id=IDS), SHUFFLED.assign(label=CLASSES[SHUFFLED.label])
    ),
    "joined past new row numbers": case(
        csv(SCORES.assign(id=IDS), index=True), csv(SHUFFLED.reset_index(drop=True), index=True)
    ),
    "joined on row numbers": case(
        csv(SCORES, index=True), csv(SHUFFLED.label, index=True), id_column=[""]
    ),
    "joined past a shared constant": case(
        SCORES.assign(file=IDS, part="val"), SHUFFLED.assign(part="val")
    ),
    "in order past old row numbers": case(
        csv(SCORES, index=True), csv(pd.Series(Y, range(500, 590)), index=True)
    ),
    "joined with labels to spare": case(SCORES.assign(id=IDS), csv(SHUFFLED) + "more,\n"),
    "a labels file over a column": case(CLEAN.assign(label=0), SHUFFLED.sort_index()[["label"]]),
    "a header of 0": case(pd.DataFrame(X), pd.Series(Y)),
    "a header of 0 over names": case(SCORES, pd.Series(CLASSES[Y])),
    "any header over names": case(SCORES, pd.Series(CLASSES[Y], name="kind")),
    "no header over labels": case(SCORES, csv(pd.Series(Y), header=False)),
}


@pytest.mark.parametrize("name", SAME)
def test_it_gives_the_clean_rows(read, name):
    files, options = SAME[name]
    split = read(*files, **options)
    np.testing.assert_array_equal(split.scores, X)
    np.testing.assert_array_equal(split.labels, Y)


REFUSED = {
    "column 'epoch' holds only whole": case(CLEAN.assign(epoch=30)),
    "column 'confidence' lies from 0 to 1": case(CLEAN.assign(confidence=P.max(1))),
    "column 'margin' would be class 3": case(CLEAN.assign(margin=X[:, 0] - X[:, 1])),
    "column 'margin' is no row's label": case(CLEAN.assign(margin=-X[:, 0], label=CLASSES[Y])),
    "column 'age' stands beside 'score'": case(
        named("score", "age", "label", frame=CLEAN.iloc[:, 1:])
    ),
    "column 'loss' is never negative": case(
        pd.DataFrame({"z": X[:, 0] - 1, "loss": abs(X[:, 1]), "y": Y == 0})
    ),
    "column 'rate' holds only one value": case(
        pd.DataFrame({"z": X[:, 0], "rate": 1.5, "y": Y == 0})
    ),
    "--class-names needs one for each": case(CLEAN, class_names=["a", "b"]),
    "column 'other' is not named like": case(named("c0", "c1", "other", "label")),
    "more than one set of scores": case(SCORES.add_prefix("logit_").join(SCORES.add_prefix("p_"))),
    "would belong to column 'bird', and score highest in 'plane'": case(CLEAN.iloc[:, ::-1]),
    "two columns named 'a'": case(named("a", "a", "b", "label")),
    "could be in any of 'label', 'target'": case(CLEAN.assign(target=Y)),
    "could count from 0": case(named("c1", "c2", "c3", "label").assign(label=Y % 2 + 1)),
    "line 4 has 'boat' in column 'label'": case(
        with_line(4, "1,2,3.5,boat", csv(CLEAN.assign(label=CLASSES[Y])))
    ),
    "line 4 has '' in column 'label'": case(with_line(4, "1,2,3.5,")),
    "line 4 has '7' in column 'label'": case(with_line(4, "1,2,3.5,7")),
    "line 2 has 'n/a' in column 'car'": case(with_line(2, "1.5,n/a,3,0")),
    "line 1 has 'NA' in column '1'": case("1.5,NA,3\n" + csv(SCORES, header=False)),
    "line 2 has 'nats' in column 'plane'": case(with_line(2, "nats,nats,nats,")),
    "line 80 has '1.5' in column 'plane'": case(
        with_line(80, "1.5;2;3;0", csv(sep=";", decimal=","))
    ),
    "line 2 has '12%'": case(CLEAN.assign(bird="12%")),
    "line 2 has '1,234'": case(CLEAN.assign(bird="1,234")),
    "line 5 has 'x'": case('a,b,note,label\n1.5,2,"two\nlines",0\n2.5,1,n,1\n1.5,x,n,0\n'),
    "line 2 has 5 cells": case(with_line(2, "1.5,2,3,0,9")),
    "line 2 has 7 cells": case(with_line(2, "1,5,2,5,3,5,0")),
    "line 80 has 7 cells": case("Title\n" + with_line(79, "1,5,2,5,3,5,0")),
    "line 80 has 3 cells": case(with_line(80, "1.5,3,0")),
    "line 80 opens a quotation": case(with_line(80, '"1.5,2,3,0')),
    "line 1 has 2 cells": case("a,b\n" + csv(header=False)),
    "line 92 is the total": case(csv(SCORES) + ",".join(map(str, X.sum(0)))),
    "two numbers, or one with a decimal comma": case("0,5\n1,25\n-3,5\n"),
    "--encoding cp1252": case(csv(named("é", "b", "c", "label")).encode("cp1252")),
    "--encoding utf-16le": case(csv().encode("utf-16le")),
    "is empty": case("\n"),
    "no rows under the header": case("a,b,label\n"),
    "no column 'boat'": case(CLEAN, score_columns=["boat"]),
    "no column for the calibrator's 'boat'": case(CLEAN, known_columns=["plane", "car", "boat"]),
    "'-1' in column 'weight'": case(CLEAN.assign(weight=-1)),
    "'img0' in column 'id', and labels.csv has no such row": case(
        SCORES.assign(id=IDS), SHUFFLED.drop(0)
    ),
    "'img0' in column 'id', as an earlier row": case(
        SCORES.assign(id=IDS), csv(SHUFFLED) + "img0,1"
    ),
    "90 rows of scores, and labels.csv has 89": case(SCORES, pd.Series(Y[1:], name="label")),
    "one only counts its rows": case(csv(SCORES, index=True), csv(SHUFFLED.label, index=True)),
    "scores.csv is empty at line 3": case(with_line(3, ",,", csv(SCORES)), savetxt([0, *Y])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubt_is_named(read, message):
    files, options = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        read(*files, **options)


@pytest.mark.parametrize(
    ("header", "labels", "options"),
    [
        ("score", [False, True], {}),
        ("score", ["no", "YES"], {}),
        ("score", [-1, 1], {}),
        ("score", [1, 2], {}),
        ("svm", ["ham", "spam"], {"class_names": ["ham", "spam"]}),
    ],
)
def test_one_score(read, header, labels, options):
    split = read(pd.DataFrame({header: X[:, 0], "y": np.array(labels)[1 * (Y == 0)]}), **options)
    np.testing.assert_array_equal(np.c_[split.scores, split.labels], np.c_[X[:, 0], Y == 0])


@pytest.mark.parametrize("options", [{}, {"decimal": ",", "sep": ";"}])
def test_a_header_of_0_over_one_score_is_no_row(read, options):
    split = read(csv(pd.Series(X[:, 0]), **options), pd.Series(1 * (Y == 0)))
    np.testing.assert_array_equal(np.c_[split.scores, split.labels], np.c_[X[:, 0], Y == 0])


def test_true_is_the_positive_column_wherever_it_stands(read):
    split = read(pd.DataFrame({"pos": X[:, 0], "neg": X[:, 1], "label": Y == 0}))
    np.testing.assert_array_equal(split.labels, Y != 0)


def test_a_reference_class_and_a_masked_one_are_scores(read):
    split = read(named("c0", "c1", "c2", "label").assign(c0=0, c3=-np.inf), scored=False)
    assert split.read_as["scores"] == ["c0", "c1", "c2", "c3"]


def test_the_positive_class_is_never_guessed(read):
    with pytest.raises(ValueError, match="--class-names"):
        read(pd.DataFrame({"score": X[:, 0], "label": np.where(Y, "ham", "spam")}))


def test_every_role_is_read_and_shown(read):
    extras = {"id": IDS, "weight": P[:, 0], "patient": ["b", "a", "b"] * 30, "note": "x"}
    split = read(CLEAN.assign(**extras), group_column="patient")
    np.testing.assert_array_equal(
        np.c_[split.weights, split.groups], np.c_[P[:, 0], [1, 0, 1] * 30]
    )
    assert split.describe().splitlines()[1:] == [
        "  scores:   'plane', 'car', 'bird'",
        "  labels:   'label'",
        "  weights:  'weight'",
        "  groups:   'patient'",
        "  ids:      'id'",
        "  not used: 'note'",
    ]


@pytest.mark.parametrize("apart", [False, True])
def test_multilabel_columns_are_paired_by_name(read, apart):
    truth = pd.DataFrame(X > 1, columns=CLASSES).iloc[:, ::-1]
    files = [SCORES, truth] if apart else [SCORES.join(truth.astype(int).add_prefix("y_"))]
    np.testing.assert_array_equal(read(*files, multilabel=True).labels, X > 1)


@pytest.mark.parametrize(
    "frame",
    [
        CLEAN.assign(label=pd.Categorical(CLASSES[Y])).set_axis(IDS),
        pd.DataFrame({"logits": list(X), "label": Y}),
    ],
)
def test_parquet(tmp_path, frame):
    frame.to_parquet(tmp_path / "a.parquet")
    split = data.read(tmp_path / "a.parquet")[""]
    assert torch.equal(split.scores, torch.tensor(X)) and split.labels.tolist() == Y.tolist()
