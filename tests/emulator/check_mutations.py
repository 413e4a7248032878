"""A removed barrier or a shifted index fails the quick tests. Each case rebuilds a copy."""

import pytest

from tests.emulator import copies

RACE, WRONG = "a race in shared memory", "assert"


def without_barrier(name, reason, tests, evidence=RACE):
    return name, f"__syncthreads();  // {reason}", "//", tests, evidence


# The file, its text before and after, the tests to run, and what their failure must say.
MUTATIONS = [
    without_barrier("rows_forward.cu", "x is staged", "test_sort.py", "shared memory"),
    without_barrier("sort.cuh", "nobody still reads them", "test_sort.py"),
    without_barrier("top.cu", "nobody still reads them", "test_head.py"),
    without_barrier("group.cuh", "the next scan overwrites the totals", "test_values.py"),
    without_barrier("integrand.cuh", "the next evaluation overwrites", "test_integrate.py"),
    without_barrier("lookup.cu", "the terms are staged", "test_lookup.py", "shared memory"),
    without_barrier("sweep.cu", "every warp has given", "test_sweep.py"),
    without_barrier("tail.cu", "the head's heights go on top", "test_head.py", WRONG),
    ("sort.cuh", "group.barrier();  // nobody", "//", "test_sort.py", RACE),
    ("rows_forward.cu", "L::fill(buffers.other, T{});", "", "test_values.py", "unwritten"),
    (
        "lookup.cu",
        "k * kWarp < remaining",
        "k * kWarp <= remaining",
        "test_lookup.py",
        "outside every tensor",
    ),
    (
        "walk.cuh",
        "row.logit(row.first + kCount)",
        "row.logit(row.first + kCount - 1)",
        "test_gradients.py",
        "jacobian mismatch",
    ),
    # A row that the swaps have not sorted must be sorted again, and the two zeros must tie.
    ("sort.cuh", "kSwapRounds) return false", "kSwapRounds) return true", "test_sort.py", WRONG),
    ("sort.cuh", "(score + 0.0f)", "(score)", "test_cuda_designs.py", WRONG),
    ("sort.cuh", "group.barrier();  // both ends", "//", "test_cuda_designs.py", RACE),
    ("product.cuh", "mma(left.low, right.high, small_[n]);", "", "test_map_network.py", WRONG),
    ("product.cuh", "__fmul_rz", "__fmul_rn", "test_map_network.py", WRONG),
    without_barrier("perceptron.cuh", "nobody still reads what", "test_map_network.py"),
    without_barrier("wide_rows.cu", "the window is whole", "test_cuda_designs.py", "shared memory"),
    without_barrier("serve_rows_backward.cu", "the row's first thread", "test_serving.py"),
    ("top.cu", "me == k - 1", "me == k - 2", "test_head.py", WRONG),
]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutant")
    copies.configure(folder, 90)
    return folder


@pytest.mark.parametrize(
    ("name", "old", "new", "tests", "evidence"), MUTATIONS, ids=[case[0] for case in MUTATIONS]
)
def test_a_mutation_is_caught(copy, name, old, new, tests, evidence):
    source = copy / "csrc" / "cuda" / name
    text = source.read_text()
    assert text.count(old) == 1
    source.write_text(text.replace(old, new))
    try:
        copies.build(copy)
    finally:
        source.write_text(text)
    done = copies.run_quick_tests(copy, f"tests/ops/{tests}")
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert evidence in done.stdout.lower()
