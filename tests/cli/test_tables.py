"""A table as people save it gives the clean table's rows, or a message that names the cause."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from order_calib.cli import data, names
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

    def call(scores, labels=None, /, **options):
        for name, content in [("scores.csv", scores), ("labels.csv", labels)]:
            content = csv(content) if isinstance(content, pd.DataFrame | pd.Series) else content
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content or b"")
        columns = {role: options.pop(role) for role in names.OPTIONS if role in options}
        request = Request(None if labels is None else Path("labels.csv"), columns, **options)
        return data.read(Path("scores.csv"), request)[""]

    return call


def csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def named(*header, frame=CLEAN):
    return frame.set_axis(header, axis=1)


def savetxt(array, **options):
    np.savetxt(file := io.StringIO(), array, **options)
    return file.getvalue()


def with_line(number, line, text=None):
    lines = (text or csv()).split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def with_text(cells):
    """A TSV as a program writes it that knows nothing of quotes."""
    lines = zip(["text", *cells], csv(sep="\t").splitlines(), strict=True)
    return "".join(f"{cell}\t{line}\n" for cell, line in lines)


def vectors(rows):
    """As Spark stores them."""
    return [{"type": 1, "size": None, "indices": None, "values": row} for row in rows]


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
    "classes named nan and 01": case(
        named("nan", "01", "c", "label").assign(label=np.array(["nan", "01", "c"])[Y]), scores=["*"]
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
    "UTF-16 with no mark": case(csv().encode("utf-16le")),
    "any encoding of Python's": case(csv().encode("cp037"), encoding="cp037"),
    "a confidence beside them": case(CLEAN.assign(confidence=P.max(1), prediction=X.argmax(1))),
    "a stray among marked ones": case(named("p0", "p1", "p2", "y").assign(p_max=P.max(1))),
    "stray quotes": case(with_text(['"So far', "x", 'a 27" screen', '"Dune" again', "x"] * 18)),
    "two quotes round whole rows": case(with_text(["x", '"from', "x", 'to"', *IDS[4:]])),
    "a TSV that pandas quoted": case(csv(CLEAN.assign(text='a "b"\tc\nd'), sep="\t")),
    "old line ends": case(csv(lineterminator="\r")),
    "typographic minus": case(csv().replace("-", "−")),
    "a title": case("Validation scores, run 2\n\n" + csv()),
    "a padded title": case("Scores,,,\nRows:,90,,\n,,,\n" + csv()),
    "a separator line": case("sep=;\n" + csv(sep=";")),
    "names over names": case("scores,scores,scores,truth\n" + csv()),
    "savetxt": case(savetxt(CLEAN), labels=["-1"]),
    "savetxt with a header": case(savetxt(CLEAN, fmt="%9.3f", header="a b c label")),
    "savetxt with a title": case(savetxt(CLEAN, header="my scores"), labels=["-1"]),
    "a gap and a role's name in the first row": case(
        SCORES.assign(note=["label", *IDS[1:]], id=[None, *range(89)]), pd.Series(Y, name="y")
    ),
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
        CLEAN.iloc[:, ::-1].assign(loss=P[:, 0]), scores=["plane,car", "bird"]
    ),
    "named by a pattern": case(CLEAN.assign(id=range(90), note="x"), scores=["*"]),
    "known to the calibrator": case(
        CLEAN.iloc[:, ::-1].assign(loss=P[:, 0]), known_columns=CLASSES.tolist()
    ),
    "joined on ids": case(SCORES.assign(id=IDS), SHUFFLED),
    "joined on any shared name": case(
        SCORES.assign(image=IDS), named("Image", "label", frame=SHUFFLED)
    ),
    "joined on ids of other names": case(SCORES.assign(image_id=IDS), SHUFFLED),
    "joined by option": case(
        SCORES.assign(file=IDS), named("name", "label", frame=SHUFFLED), ids=["file,name"]
    ),
    "joined with named labels": case(
        SCORES.assign(id=IDS), SHUFFLED.assign(label=CLASSES[SHUFFLED.label])
    ),
    "joined past new row numbers": case(
        csv(SCORES.assign(id=IDS), index=True), csv(SHUFFLED.reset_index(drop=True), index=True)
    ),
    "joined on row numbers": case(
        csv(SCORES, index=True), csv(SHUFFLED.label, index=True), ids=[""]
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
    "Add --score-columns plane,car,bird,epoch .less any": case(CLEAN.assign(epoch=30)),
    "numbers in 'plane', 'car', 'bird', 'lynx', and the labels 'bird', 'car', 'plane'": case(
        CLEAN.assign(lynx=-X[:, 0], label=CLASSES[Y])
    ),
    "numbers in 'score', 'age'": case(named("score", "age", "label", frame=CLEAN.iloc[:, 1:])),
    "Add --score-columns svm or --score-columns mlp or": case(
        pd.DataFrame({"svm": X[:, 0], "mlp": X[:, 1], "label": 1 * (Y == 0)})
    ),
    "Add --score-columns svm_score or": case(
        pd.DataFrame({"svm_score": X[:, 0], "mlp_score": X[:, 1], "label": 1 * (Y == 0)})
    ),
    "Add --weight-column weight .if so. or --ignore-column weight": case(CLEAN.assign(weight=70)),
    "Add --group-column group": case(CLEAN.assign(group=["control", "treated"] * 45)),
    "--class-names needs one for each": case(CLEAN, class_names=["a", "b"]),
    "more than one set of scores": case(
        SCORES.add_prefix("logit_").join(SCORES.add_prefix("p_")).assign(label=Y)
    ),
    "rows of class 0 score highest in column 2": case(CLEAN.iloc[:, ::-1]),
    "Name their file after it, or one of 'plane', 'car', 'bird' with --label-column": case(SCORES),
    "two columns named 'a'": case(named("a", "a", "b", "label")),
    "could be in any of 'label', 'target'": case(CLEAN.assign(target=Y)),
    "could count from 0": case(named("p1", "p2", "p3", "label").assign(label=Y % 2 + 1)),
    "line 4 has the label 'boat'": case(
        with_line(4, "1,2,3.5,boat", csv(CLEAN.assign(label=CLASSES[Y])))
    ),
    "the labels '0', '1', '2', '7'": case(with_line(4, "1,2,3.5,7")),
    "line 4 has the label '7'": case(with_line(4, "1,2,3.5,7"), scores=["*"]),
    "line 2 has 'n/a' in column 'car'": case(with_line(2, "1.5,n/a,3,0")),
    "line 1 has 'NA' in column '1'": case("1.5,NA,3,0\n" + csv(header=False), labels=["3"]),
    "line 2 has 'nats' in column 'plane'": case(with_line(2, "nats,nats,nats,")),
    "line 80 has '1.5' in column 'plane'": case(
        with_line(80, "1.5;2;3;0", csv(sep=";", decimal=","))
    ),
    "line 2 has '12%'": case(named("p0", "p1", "p2", "y").assign(p2="12%")),
    "line 2 has '1,234'": case(CLEAN.assign(bird="1,234"), scores=["0,1,2"]),
    "line 5 has 'x'": case('p0,p1,note,label\n1.5,2,"two\nlines",0\n2.5,1,n,1\n1.5,x,n,0\n'),
    "line 2 has 5 cells": case(with_line(2, "1.5,2,3,0,9")),
    "line 2 has 7 cells": case(with_line(2, "1,5,2,5,3,5,0")),
    "line 80 has 7 cells": case("Title\n" + with_line(79, "1,5,2,5,3,5,0")),
    "line 80 has 3 cells": case(with_line(80, "1.5,3,0")),
    "line 80 has '\"1.5": case(with_line(80, '"1.5,2,3,0')),
    "line 1 has 2 cells": case("a,b\n" + csv(header=False)),
    "numbers in '0', '1'": case("0,5\n1,25\n-3,5\n", "0\n1\n0\n"),
    "--encoding cp1252": case(csv(named("é", "b", "c", "label")).encode("cp1252")),
    "unknown encoding: klingon": case(CLEAN, encoding="klingon"),
    "there is no table": case("\n"),
    "no rows under the header": case("a,b,label\n"),
    "no column 'boat'": case(CLEAN, scores=["boat"]),
    "calibrator has 'plane', 'car', 'boat'": case(CLEAN, known_columns=["plane", "car", "boat"]),
    "'img0' in column 'id', and labels.csv has no such row": case(
        SCORES.assign(id=IDS), SHUFFLED.drop(0)
    ),
    "'img0' in column 'id', as a later row": case(SCORES.assign(id=IDS), csv(SHUFFLED) + "img0,1"),
    "90 rows of scores, and labels.csv has 89": case(SCORES, pd.Series(Y[1:], name="label")),
    "Add --id-column file --id-column id": case(
        SCORES.assign(file=IDS, part="val"), SHUFFLED.assign(part="val")
    ),
    "or --ignore-column 0 .for the order": case(
        csv(SCORES, index=True), csv(SHUFFLED.label, index=True)
    ),
    "scores.csv: line 3 is empty": case(with_line(3, ",,", csv(SCORES)), savetxt([0, *Y])),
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
    split = read(pd.DataFrame({"p_pos": X[:, 0], "p_neg": X[:, 1], "label": Y == 0}))
    np.testing.assert_array_equal(split.labels, Y != 0)


def test_a_marked_column_is_a_class_whatever_it_holds(read):
    frame = SCORES.assign(plane=0, lynx=-np.inf).add_prefix("logit_").assign(label=CLASSES[Y])
    assert read(frame, scores=["*"]).read_as["scores"] == list(frame)[:4]
    assert read(frame.assign(logit_plane=X[:, 0])).read_as["scores"] == list(frame)[:4]


@pytest.mark.parametrize("apart", [False, True])
def test_a_blank_label_is_left_out_and_counted(read, apart):
    labels = pd.Series(Y, name="label").mask(np.arange(90) % 10 == 3)
    split = read(SCORES, labels) if apart else read(SCORES.assign(label=labels))
    np.testing.assert_array_equal(split.labels, labels.fillna(-100))
    assert "Left out for a blank label: 9 of 90." in split.notes


@pytest.mark.parametrize(
    ("header", "labels", "options"),
    [
        (("true_label", "pred_label", "confidence"), Y, {}),
        (("label", "prediction", "confidence"), Y % 2, {}),
        (("label", "predicted", "score"), CLASSES[Y], {}),
        (("y", "guess", "sure"), Y, {"predictions": ["guess"]}),
    ],
)
def test_a_confidence_is_one_score_for_being_right(read, header, labels, options):
    said, sure = np.roll(labels, 1), P.max(1).clip(1 / len(set(labels)))
    split = read(pd.DataFrame(dict(zip(header, [labels, said, sure], strict=True))), **options)
    np.testing.assert_array_equal(np.c_[split.scores, split.labels], np.c_[sure, labels == said])


def test_a_score_of_two_classes_is_for_class_1_beside_predictions(read):
    split = read(pd.DataFrame({"y_true": Y % 2, "y_pred": Y // 2, "y_prob": P[:, 0]}))
    np.testing.assert_array_equal(np.c_[split.scores, split.labels], np.c_[P[:, 0], Y % 2])


def test_the_positive_class_is_never_guessed(read):
    with pytest.raises(ValueError, match="--class-names"):
        read(pd.DataFrame({"score": X[:, 0], "label": np.where(Y, "ham", "spam")}))


def test_every_role_is_read(read):
    extras = {"id": IDS, "sample_weight": P[:, 0], "patient": ["b", "a", "b"] * 30, "note": "x"}
    split = read(CLEAN.assign(**extras), groups=["patient"])
    np.testing.assert_array_equal(split.arrays["sample_weight"], P[:, 0])
    assert split.arrays["groups"].tolist() == extras["patient"]
    assert split.read_as == {
        "scores": ["plane", "car", "bird"],
        "labels": ["label"],
        "weights": ["sample_weight"],
        "groups": ["patient"],
        "ids": ["id"],
        "not used": ["note"],
    }


@pytest.mark.parametrize("apart", [False, True])
def test_multilabel_columns_are_paired_by_name(read, apart):
    truth = pd.DataFrame(X > 1, columns=CLASSES).iloc[:, ::-1]
    files = [SCORES, truth] if apart else [SCORES.join(truth.astype(int).add_prefix("y_"))]
    np.testing.assert_array_equal(read(*files, multilabel=True).labels, X > 1)


@pytest.mark.parametrize(
    "frame",
    [
        CLEAN.assign(label=pd.Categorical(CLASSES[Y])).set_axis(IDS),
        pd.DataFrame({"logits": list(X), "embedding": list(P), "label": Y}),
        pd.DataFrame({"output": list(X), "label": Y}),
        pd.DataFrame({"rawPrediction": vectors(-X), "probability": vectors(X)}).assign(
            label=Y * 1.0, prediction=X.argmax(1) * 1.0
        ),
    ],
)
def test_parquet(tmp_path, frame):
    frame.to_parquet(tmp_path / "a.parquet")
    split = data.read(tmp_path / "a.parquet")[""]
    assert torch.equal(split.scores, torch.tensor(X)) and split.labels.tolist() == Y.tolist()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "parts"])
def test_compressed_text_and_a_folder_of_parts(tmp_path, name):
    if name == "parts":
        CLEAN.assign(day=np.arange(90) // 30).to_parquet(tmp_path / name, partition_cols=["day"])
        (tmp_path / name / "_SUCCESS").touch()
    else:
        CLEAN.assign(day=np.arange(90) // 30).to_csv(tmp_path / name, index=False)
    split = data.read(tmp_path / name, Request(columns={"groups": ["day"]}))[""]
    assert torch.equal(split.scores, torch.tensor(X)) and split.labels.tolist() == Y.tolist()


def assert_clean_rows(path, **options):
    split = data.read(path, Request(**options))[""]
    assert torch.equal(split.scores, torch.tensor(X)) and split.labels.tolist() == Y.tolist()


@pytest.mark.parametrize("name", ["part.{}.parquet", "shard={}/data.parquet"])
def test_parts_are_read_in_the_order_of_their_numbers(tmp_path, name):
    for number, rows in enumerate(np.split(np.arange(90), 15)):
        path = tmp_path / "parts" / name.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        SCORES.iloc[rows].to_parquet(path, index=False)
    np.save(tmp_path / "labels.npy", Y)
    assert_clean_rows(
        tmp_path / "parts", labels=tmp_path / "labels.npy", columns={"scores": ["0,1,2"]}
    )


def test_parts_may_differ_in_the_size_of_their_strings(tmp_path):
    for number, kind in enumerate([pa.string(), pa.large_string()]):
        rows = slice(45 * number, 45 * (number + 1))
        part = {"logits": list(X[rows]), "id": pa.array(IDS[rows], kind), "label": Y[rows]}
        pq.write_table(pa.table(part), tmp_path / f"{number}.parquet")
    assert_clean_rows(tmp_path)


def test_scores_may_be_tensors_of_one_axis(tmp_path):
    for name, shape in [("rows.parquet", (90, 3)), ("images.parquet", (90, 3, 1, 1))]:
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(shape))
        pq.write_table(pa.table({"logits": tensors, "label": Y}), tmp_path / name)
    assert_clean_rows(tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match="has no scores"):
        data.read(tmp_path / "images.parquet")


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="Parquet has no views there")
def test_labels_and_ids_may_be_string_views(tmp_path):
    ids, words = (pa.array(list(cells), pa.string_view()) for cells in (IDS, CLASSES[Y]))
    pq.write_table(pa.table(SCORES).append_column("id", ids), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": ids, "label": words}), tmp_path / "b.parquet")
    assert_clean_rows(tmp_path / "a.parquet", labels=tmp_path / "b.parquet")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("frame", [CLEAN, pd.DataFrame({"id": IDS, "logits": list(X), "y": Y})])
def test_json_lines(tmp_path, name, frame):
    frame.to_json(tmp_path / name, orient="records", lines=True)
    assert_clean_rows(tmp_path / name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"logits": [1.5, 2', "line 3 is not one JSON object"),
        ("[1.5, 2]", "line 3 is not one JSON object"),
        ('{"logits": [1.5, null], "y": 0}', "line 3 has '.1.5, null.' in column 'logits'"),
        ('{"logits": [1.5, 2], "y": 5}', "line 3 has the label '5'"),
    ],
)
def test_a_bad_json_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"logits": [0.5, 2], "y": 1}}\n\n{line}\n')
    with pytest.raises(ValueError, match=message):
        data.read(tmp_path / "a.jsonl")
