import contextlib
import os
import subprocess
import sys
import types
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import order_calib as oc
from order_calib.runtime import backends
from order_calib.runtime.precision import without_autocast


@pytest.fixture
def undecided(monkeypatch):
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.delenv(backends.ENVIRONMENT_VARIABLE, raising=False)


def test_the_kernels_were_built(undecided):
    assert oc.backend(torch.zeros(1)).startswith("cpu")


def test_the_environment_forces_a_backend(undecided, monkeypatch):
    for backend in backends.available():
        if backend.device_type == "cpu":
            backends._chosen.clear()
            monkeypatch.setenv(backends.ENVIRONMENT_VARIABLE, backend.name)
            assert oc.backend(torch.zeros(1)) == backend.name
    backends._chosen.clear()
    monkeypatch.setenv(backends.ENVIRONMENT_VARIABLE, "fast")
    with pytest.raises(ValueError, match="'fast'"):
        oc.sort(torch.zeros(1))


def test_a_gpu_that_cannot_run_the_kernels_gets_the_reference_and_one_warning(
    undecided, monkeypatch
):
    native = types.SimpleNamespace(cuda_problem=lambda index: "the driver is too old")
    monkeypatch.setattr(backends, "_native_module", lambda: native)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = [backends.select(torch.device("cuda", 0)) for _ in range(2)]
    assert chosen == [backends.REFERENCE] * 2
    (warning,) = caught
    assert "driver is too old" in str(warning.message) and "Reinstall" in str(warning.message)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_the_build_names_why_it_cannot_use_a_gpu():
    assert backends._native_module().cuda_problem(99)


def test_without_the_native_module_there_is_one_warning_at_first_use():
    code = """
import sys
sys.modules["order_calib._native"] = None
import torch, order_calib as oc
print("imported", file=sys.stderr)
for _ in range(2):
    print(oc.order_preserving(torch.tensor([1.0, 4, 2]), torch.tensor([2.0, 3, 10])).tolist())
"""
    environment = os.environ | {"PYTHONWARNINGS": "always::RuntimeWarning"}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert done.stdout == "[3.0, 10.0, 6.0]\n" * 2
    assert done.stderr.split("imported")[1].count("has no native kernels (") == 1


def test_a_fake_tensor_may_name_a_gpu_that_is_not_there(undecided):
    with FakeTensorMode():
        x = torch.empty(3, 5, device=f"cuda:{torch.cuda.device_count()}")
        out = oc.order_preserving(x, x)
    assert (out.shape, out.device) == (x.shape, x.device)


def test_autocast_is_turned_off_on_mps():
    x = types.SimpleNamespace(is_mps=True, is_meta=False, device=torch.device("mps"))
    with torch.autocast("mps", torch.float16):
        assert torch.is_autocast_enabled("mps")
        with without_autocast(x):
            assert not torch.is_autocast_enabled("mps")


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"widht": 3}, TypeError, "widht is none of kernel, outer"),
        ({"kernel": "shuffle"}, ValueError, "shuffle is none of kSort"),
        ({"x": (torch.zeros(1, dtype=torch.int8), 1, 1, 1)}, ValueError, "torch.int8 is none of"),
    ],
)
def test_the_binding_refuses_names_that_a_kernel_lacks(native, fields, error, words):
    with pytest.raises(error, match=words):
        native.launch("rows", torch.zeros(0).device, **fields)


def test_registered_ops_take_named_arguments(native):
    x = torch.randn(3, 5)
    values, _ = torch.ops.order_calib.sort(x=x, dim=0)
    assert torch.equal(values, x.sort(0, descending=True).values)


def test_the_import_leaves_the_compiler_alone():
    code = "import sys, order_calib; sys.exit('torch._dynamo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_gpu_launch_takes_the_tensors_device_and_stream_and_restores_the_device(monkeypatch):
    current, seen = [0], []

    def exchange(index):
        previous, current[0] = current[0], index
        return previous

    def kernel(fields, threads, device, stream, scratch, size):
        seen.append((current[0], threads, device, stream))
        raise RuntimeError("no kernel image")

    for name in ("_cuda_exchangeDevice", "_cuda_maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, name, exchange, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: 70 + i, raising=False)
    backend = backends.Backend("cuda", types.SimpleNamespace(top=kernel), "cuda")
    with pytest.raises(RuntimeError, match="no kernel image"):
        backend.launch("top", torch.device("cuda", 1))
    assert (seen, current) == ([(1, 0, 1, 71)], [0])


def test_the_binding_refuses_a_sequence_that_is_too_long(native):
    with pytest.raises(ValueError, match="longer than its field"):
        native.launch("map_network", torch.zeros(1).device, hidden=[1, 2, 3, 4])
