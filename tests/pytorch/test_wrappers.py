"""FSDP, DataParallel, Lightning and TorchScript."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import device_mesh, fsdp

import order_calib as oc
from tests.pytorch.two_processes import in_two_processes
from tests.samples import MODULES, fitted, miscalibrated, shaken

X, LABELS = miscalibrated(40, 6)
EVERY_MODULE = MODULES | {
    "frozen": lambda n: shaken(oc.nn.Diagonal(6, panels=32), 0.1).freeze(),
    "monotonic": lambda n: oc.nn.Monotonic((4, 4), steps=8),
    "integrand": lambda n: oc.nn.Integrand(4),
}


def flat_shards(model):
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def shards_by_parameter(model):
    mesh = device_mesh.init_device_mesh("cpu", (2,))
    fsdp.fully_shard(model[1], mesh=mesh)
    return fsdp.fully_shard(model, mesh=mesh)


def trained(wrap, rows):
    """The results of each f∘g before, between and after two steps."""
    results = {}
    for name, make in EVERY_MODULE.items():
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(6, 6), shaken(make(6), 0.1)).double())
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            out = model(X.double())
            results[name, step] = out.detach()
            optimiser.zero_grad()
            nn.functional.cross_entropy(out[rows], LABELS[rows]).backward()
            optimiser.step()
    return results


def work(rank, folder):
    expected = trained(lambda model: model, slice(None))
    for wrap in (flat_shards, shards_by_parameter):
        torch.testing.assert_close(trained(wrap, slice(rank, None, 2)), expected)


def test_sharded_steps_on_two_processes_match_one_process(tmp_path):
    in_two_processes(work, tmp_path)


def replica(module):
    """What `nn.parallel.replicate` makes on each GPU: its weights are plain tensors."""
    twin = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(twin, name, replica(child))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(twin, name, parameter.clone())
    return twin


@pytest.mark.parametrize("name", sorted(set(EVERY_MODULE) - {"frozen"}))
def test_a_replica_of_data_parallel_gives_the_same_gradients(backend, name):
    module, x = shaken(EVERY_MODULE[name](6), 0.1), torch.randn(5, 6)
    twin, weights = replica(module), list(module.parameters())
    assert not list(twin.parameters())
    actual, expected = (torch.autograd.grad(m(x).square().sum(), weights) for m in (twin, module))
    torch.testing.assert_close(actual, expected)


def test_a_temperature_that_was_stored_with_no_axis():
    stored = torch.load(Path(__file__).with_name("released_temperature.pt"), weights_only=False)
    model = nn.Sequential(oc.nn.Temperature())
    model.load_state_dict(stored["state_dict"])
    for each in (model, stored["pickled"]):
        assert torch.equal(each(stored["x"]), stored["results"])
        assert torch.equal(each[0].temperature, stored["temperature"])


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_brings_its_calibrator(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, calibrator):
            super().__init__()
            self.save_hyperparameters()
            self.calibrator = calibrator

    calibrator, trainer = fitted("auto"), lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(Model(calibrator))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = Model.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    assert torch.equal(loaded.calibrator(X), calibrator(X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*MODULES, "auto", "multilabel"])
def test_torchscript_and_the_old_exporter_name_the_supported_way(name):
    model = nn.Sequential(nn.Linear(6, 6), MODULES[name](6) if name in MODULES else fitted(name))
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.jit.script(model)
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_function_names_the_supported_way():
    def top(x):
        return oc.sort(x)[0]

    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.jit.script(top)
