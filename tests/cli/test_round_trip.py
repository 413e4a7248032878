"""What `apply` does not calibrate comes out as it went in."""

import csv
import datetime
import decimal
import itertools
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


def as_exact_numbers(cells):
    return [
        decimal.Decimal(c) if c.strip().lower() not in ("", "nan") else c.strip().lower()
        for c in cells
    ]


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
            found, expected = as_text(column.cells), as_text(before)
            is_number = pa.types.is_floating(column.cells.type) or column.cells.type == pa.int64()
            if is_number and source != ".parquet":  # the text 1.50 is the number 1.5
                found, expected = as_exact_numbers(found), as_exact_numbers(expected)
                assert "007" not in as_text(before), seed
            assert found == expected, seed
            assert column.cells.type == before.type or {source, target} != {".parquet"}, seed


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
