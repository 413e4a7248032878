"""Two gloo processes on loopback, and data-loader workers."""

from unittest import mock

import pytest
import torch
from torch import distributed, nn

import order_calib as oc
from tests.pytorch.two_processes import in_two_processes
from tests.samples import MODULES, assert_same_bits, miscalibrated, shaken

X, LABELS = miscalibrated(500, 6)


def train(wrap, rows):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), *(make(6) for make in MODULES.values())).double()
    wrapped, optimiser = wrap(model), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(wrapped(X[rows].double()), LABELS[rows]).backward()
        optimiser.step()
    return model.state_dict()


def work(rank, folder):
    group, shard = distributed.group.WORLD, slice(130, None) if rank else slice(130)
    batches = list(zip(X[shard].split(50), LABELS[shard].split(50), strict=True))
    with pytest.raises(ValueError, match="Rank 1: Row 0 has the label"):
        oc.fit(X[shard], LABELS[shard] + 6 * rank, group=group)
    with pytest.raises(TypeError, match="Pass those as group"):
        oc.fit(X, LABELS, groups=group)
    with pytest.raises(ValueError, match="Rank 0: folds must be"):
        oc.fit(X, LABELS, folds=1 + rank, group=group)
    with pytest.raises(RuntimeError, match="Rank 1: ZeroDivisionError"):
        oc.fit(((X, LABELS) for _ in [1] if 1 / (1 - rank)), group=group)
    failing = mock.patch("order_calib.fitting.fit.fit_temperature", side_effect=MemoryError)
    with failing, pytest.raises(RuntimeError, match="Rank 0: MemoryError"):
        oc.fit(X, LABELS, group=group)
    results = {
        "trained": train(nn.parallel.DistributedDataParallel, slice(rank, None, 2)),
        "fitted": oc.fit(batches, folds=2, group=group)(X),
        "one empty": oc.fit([(X, LABELS)] * rank, folds=2, group=group)(X),
        "ece": oc.metrics.Accumulator().update(X[shard], LABELS[shard]).gathered().ece(),
    }
    torch.save(results, folder / f"{rank}.pt")


def test_two_processes_agree_with_one(tmp_path, threads):
    in_two_processes(work, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same_bits(first, second)
    threads(1)
    assert_same_bits([first["fitted"], first["one empty"]], [oc.fit(X, LABELS, folds=2)(X)] * 2)
    torch.testing.assert_close(first["trained"], train(lambda model: model, slice(None)))
    assert first["ece"] == pytest.approx(oc.metrics.ece(X, LABELS))


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_forked_workers_after_the_parent_has_used_threads(threads):
    threads(2)
    modules = [shaken(make(100), 0.05).requires_grad_(False) for make in MODULES.values()]
    batches = torch.randn(4, 1000, 100)

    def calibrate(x):
        return [module(x) for module in modules]

    expected = list(map(calibrate, batches))
    loader = torch.utils.data.DataLoader(
        batches,
        None,
        num_workers=2,
        collate_fn=calibrate,
        multiprocessing_context="fork",
        timeout=120,
    )
    torch.testing.assert_close(list(loader), expected, atol=1e-4, rtol=1e-4)
