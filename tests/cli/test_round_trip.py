"""What `apply` does not calibrate comes out as it went in."""

import csv
import datetime
import decimal
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import order_calib as oc
from order_calib.cli import data
from order_calib.cli.main import main
from order_calib.cli.split import Request
from order_calib.cli.tables.table import spelled
from tests.samples import miscalibrated

X, LABELS = miscalibrated(100, 3)
CLASSES = ["a", "b", "c"]
CALIBRATOR = oc.fit(X, LABELS, method="temperature", class_names=CLASSES)
FORMATS = [".csv", ".tsv", ".csv.gz", ".parquet"]
PIECES = [*'"",;|\t\n\r =+-@#\\é日', "\r\n", "NA", "nan", "null", "007", "1.50", "1e3", "x", "True"]
WORDS = ["007", "1.50", "1e3", "NA", "True", "-0", "+1", " 5", "12345678901234567890123", ""]
TYPED = [
    (pa.int64(), lambda r: 1234567890123456789 + r.randrange(9)),
    (pa.uint64(), lambda r: 2**64 - 1 - r.randrange(9)),
    (pa.int8(), lambda r: r.randrange(-9, 9)),
    (pa.float64(), lambda r: r.choice([r.gauss(0, 1), 3.0, 1e300, 1e-7, -np.inf])),
    (pa.bool_(), lambda r: r.random() < 0.5),
    (pa.date32(), lambda r: datetime.date(2024, 1, r.randint(1, 28))),
    (pa.timestamp("ns", "UTC"), lambda r: r.getrandbits(60)),
    (pa.decimal128(9, 2), lambda r: decimal.Decimal(r.randrange(999)) / 100),
    (pa.list_(pa.int32()), lambda r: [1] * r.randrange(3)),
    (pa.dictionary(pa.int8(), pa.string()), lambda r: r.choice(["x", "007"])),
    (pa.string(), lambda r: r.choice(WORDS)),
    (pa.string(), lambda r: r.choice(["007", "12", "7"])),
    (pa.string(), lambda r: "".join(r.choices(PIECES, k=r.randrange(5)))),
    (pa.string(), lambda r: "".join(r.choices(PIECES, k=r.randrange(9)))),
]
SEEDS = range(12)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oc.save(CALIBRATOR, "calibrator")


def awkward(r):
    rows = r.choice([1, 2, 5, 30, 100])
    columns = [(name, pa.array(X[:rows, i].double().numpy())) for i, name in enumerate(CLASSES)]
    for i, (kind, make) in enumerate(r.sample(TYPED, r.randint(1, 6))):
        cells = [None if r.random() < 0.2 else make(r) for _ in range(rows)]
        name = r.choice(["note", "=sum", 'a "b", c', "é ", "parent"]) + str(i)
        columns.append((name, pa.array(cells, kind)))
    r.shuffle(columns)
    return pa.table(dict(columns))


def as_text(cells):
    return spelled(cells).to_pylist()


def save(table, path):
    if path.suffix == ".parquet":
        return pq.write_table(table, path)
    cells = {name: as_text(table[name].combine_chunks()) for name in table.column_names}
    separator = "\t" if path.suffix == ".tsv" else ","
    return pd.DataFrame(cells).to_csv(path, sep=separator, index=False, lineterminator="\r\n")


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_other_cells_are_unchanged(source, target):
    for seed in SEEDS:
        table = awkward(random.Random(f"{seed}{source}{target}"))
        save(table, Path(f"in{source}"))
        assert main(["apply", "calibrator", f"in{source}", "-o", f"out{target}"]) == 0, seed
        split = data.read(Path(f"out{target}"), Request(known_columns=CLASSES, scored=False))[""]
        torch.testing.assert_close(split.scores, CALIBRATOR(X[: len(table)].double()))
        assert [column.name for column in split.table.columns] == table.column_names, seed
        for column in (c for c in split.table.columns if c.name not in CLASSES):
            before = table[column.name].combine_chunks()
            assert as_text(column.cells) == as_text(before), seed
            if source == target == ".parquet":
                assert column.cells.type == pq.read_table("in.parquet")[column.name].type, seed


def test_text_takes_a_type_in_parquet_only_where_nothing_is_lost():
    Path("in.csv").write_text(
        "a,b,c,n,x,zip,id,ok\n1,2,3,-1,0.5,007,9007199254740993,True\n3,1,2,2,2.5,12,,False\n"
    )
    main(["apply", "calibrator", "in.csv", "-o", "out.parquet"])
    assert pq.read_table("out.parquet").drop_columns(CLASSES).to_pydict() == {
        "n": [-1, 2],
        "x": [0.5, 2.5],
        "zip": ["007", "12"],
        "id": [9007199254740993, None],
        "ok": [True, False],
    }


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        *[(cells, cells) for cells in (["1.10", "1.2"], ["12e3", "5"], ["1", "1.0"], ["+1", "2"])],
        (["0x10", "5"], ["0x10", "5"]),
        (["True", "true"], ["True", "true"]),
        (["1.0", "1e-05"], [1, 1e-5]),
        (["1", "2.5"], [1, 2.5]),
        (["TRUE", "FALSE"], [True, False]),
        (["18446744073709551615", "0"], [2**64 - 1, 0]),
    ],
)
@pytest.mark.parametrize("mark", ".,")
def test_text_is_a_number_only_if_that_is_written_as_the_same_text(cells, expected, mark):
    lines = ["a;b;c;kept", *(f"1.5;2.5;3.5;{cell}" for cell in cells)]
    Path("in.csv").write_text("\n".join(lines).replace(".", mark))
    expected = [cell.replace(".", mark) if isinstance(cell, str) else cell for cell in expected]
    for name in ("out.parquet", "out.npz"):
        assert main(["apply", "calibrator", "in.csv", "-o", name]) == 0
    assert pq.read_table("out.parquet")["kept"].to_pylist() == expected
    assert np.load("out.npz")["kept"].tolist() == expected


def test_weights_are_numbers_in_an_archive_however_they_are_written():
    Path("in.csv").write_text("a,b,c,sample_weight\n1,2,3,1.50\n3,1,2,2.00\n")
    main(["apply", "calibrator", "in.csv", "-o", "out.npz"])
    assert np.load("out.npz")["sample_weight"].tolist() == [1.5, 2]


@pytest.mark.parametrize("stored_inside", [False, True])
def test_a_partition_keeps_its_text(stored_inside):
    folders = ["day=007/n=2/who=a%2Fb", "day=12/n=10/who=__HIVE_DEFAULT_PARTITION__"]
    for folder, n in zip(folders, [2, 10], strict=True):
        Path("parts", folder).mkdir(parents=True)
        part = {"a": [1.0], "b": [2.0], "c": [3.0]} | ({"n": [n]} if stored_inside else {})
        pq.write_table(pa.table(part), f"parts/{folder}/0.parquet")
    assert main(["apply", "calibrator", "parts", "-o", "out.parquet"]) == 0
    found = pq.read_table("out.parquet").drop_columns(CLASSES).to_pydict()
    assert found == {"day": ["007", "12"], "n": [2, 10], "who": ["a/b", None]}


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="Parquet has no views there")
def test_a_string_view_comes_out_as_one():
    notes = pa.array(["x", None, "a text too long to lie in the view"], pa.string_view())
    table = pa.table({name: [1.0, None, 2.0] for name in CLASSES} | {"note": notes})
    pq.write_table(table, "in.parquet")
    for name in ("out.parquet", "out.csv"):
        assert main(["apply", "calibrator", "in.parquet", "-o", name]) == 0
    assert pq.read_table("out.parquet")["note"] == table["note"]
    assert pd.read_csv("out.csv").note[2] == notes[2].as_py()


def test_json_lines_keep_their_text_and_long_ids():
    kept = {"day": ["2024-01-02", "2024-01-03"], "id": [2**64 - 1, 2**64 - 2], "answer": ["B", 3]}
    rows = [{"logits": [1, 2.5, 3], **{key: kept[key][i] for key in kept}} for i in (0, 1)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["apply", "calibrator", "in.jsonl", "-o", "out.csv"]) == 0
    found = pd.read_csv("out.csv", dtype=str)
    assert {key: found[key].tolist() for key in kept} == {k: [*map(str, kept[k])] for k in kept}


@pytest.mark.parametrize("name", ["logits", "probs"])
def test_lists_of_different_lengths_are_padded_with_masks_and_keep_their_lengths(name):
    x, labels = miscalibrated(300, 4)
    lengths = (labels + 1).clamp(min=2)
    padded = x.double().masked_fill(torch.arange(4) >= lengths[:, None], -torch.inf)
    scores = padded.softmax(1) if name == "probs" else padded
    lists = [row[:length].tolist() for row, length in zip(scores, lengths, strict=True)]
    tokens = [[7] * length for length in lengths]
    table = pa.table(
        {name: lists, "input_ids": tokens, "loss": x[:, 0].numpy(), "y": labels.numpy()}
    )
    pq.write_table(table, "in.parquet")
    assert main(["fit", "in.parquet", "-o", "fitted", "--method", "temperature"]) == 0
    expected = oc.fit(padded, labels, method="temperature").predict_proba(padded)[lengths < 4]

    pq.write_table(table.filter((lengths < 4).numpy()), "short.parquet")
    for output in ("out.parquet", "out.npy"):
        assert main(["apply", "fitted", "short.parquet", "-o", output, "--proba"]) == 0
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    found = pq.read_table("out.parquet").column(0).to_pylist()
    assert list(map(len, found)) == lengths[lengths < 4].tolist()
    np.testing.assert_allclose(np.concatenate(found), expected[expected > 0], atol=1e-5)


@pytest.mark.parametrize("index", [list("xyz"), pd.RangeIndex(3)])
def test_pandas_finds_its_types_and_its_index_again(index):
    frame = pd.DataFrame({"logits": list(X[:3].numpy()), "parent": pd.array([2**60 + 1, None, 5])})
    frame.set_axis(index).to_parquet("in.parquet")
    main(["apply", "calibrator", "in.parquet", "-o", "out.parquet", "--proba"])
    found = pd.read_parquet("out.parquet")
    pd.testing.assert_series_equal(found.parent, frame.set_axis(index).parent)
    np.testing.assert_allclose(np.stack(found.prob), CALIBRATOR.predict_proba(X[:3]), atol=1e-6)


def test_stray_quotes_come_out_as_typed():
    texts = ["x", '"So far', "x", 'a 27" screen', '"Dune" again']
    Path("in.tsv").write_text("text\ta\tb\tc\n" + "".join(f"{t}\t1.5\t2\t3\n" for t in texts))
    for name, dialect in [("a.tsv", {"delimiter": "\t", "quoting": csv.QUOTE_NONE}), ("a.csv", {})]:
        main(["apply", "calibrator", "in.tsv", "-o", name])
        rows = csv.reader(Path(name).read_text().splitlines(), **dialect)
        assert [row[0] for row in rows] == ["text", *texts]


def test_a_long_table_keeps_its_rows_in_order():
    x = X.double().repeat(400, 1)
    pd.DataFrame(x, columns=CLASSES).assign(n=range(len(x))).to_csv("in.csv", index=False)
    main(["apply", "calibrator", "in.csv", "-o", "out.csv"])
    np.testing.assert_allclose(pd.read_csv("out.csv"), np.c_[CALIBRATOR(x), range(len(x))])
