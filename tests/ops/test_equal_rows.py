import math

import pytest
import torch

from order_calib.ops.equal_rows import equal_rows
from tests.samples import DTYPES


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_zeros_of_both_signs_are_equal_and_so_are_nans(backend, dtype):
    rows = [[0.0, 1], [1, 0], [-0.0, 1], [math.nan, 1], [1, 0], [-1, 0], [math.nan, 1], [0, -1]]
    first = equal_rows(torch.tensor(rows, dtype=dtype).view(2, 4, 2))
    assert first.tolist() == [[0, 1, 0, 3], [1, 5, 3, 7]]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("count", "width", "values"), [(1, 1, 1), (1024, 1, 10**6), (3000, 7, 3)])
def test_each_row_finds_its_first_equal(backend, count, width, values, dtype):
    x, seen = torch.randint(values, (width, count)).T.to(dtype) - 1, {}
    expected = [seen.setdefault(tuple(row), i) for i, row in enumerate(x.tolist())]
    assert equal_rows(x).tolist() == expected
