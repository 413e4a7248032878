import pytest
import torch

from order_calib.runtime import backends
from tests.emulator import harness
from tests.quick import quick_cases


def pytest_addoption(parser):
    parser.addoption("--kernels", help="test the native module in this build folder, and no other")
    parser.addoption("--backend", help="test only the backend of this name")
    parser.addoption("--cases", type=int, default=150, help="random cases for each backend")
    parser.addoption("--quick", action="store_true", help="keep the cases of `make test`")


def load_backends(folder):
    """The CPU backends of the module in a build folder. One that has none is the emulator's."""
    module = harness.load_module(folder)
    found = [backends.Backend(*named) for named in module.cpu_backends()]
    return found or [harness.Emulator(module).backend]


def pytest_configure(config):
    folder, name = config.getoption("--kernels"), config.getoption("--backend")
    config.backends, config.absence = [], folder and harness.absence(folder)
    if config.absence:
        return
    found = load_backends(folder) if folder else backends.available()
    config.backends = [b for b in found if name in (None, b.name)]
    if not config.backends:
        raise pytest.UsageError(f"No backend is named {name}.")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.config.absence:
        cannot_emulate(item.config.absence)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if harness.UNSUPPORTED in str(error):
            cannot_emulate(str(error))
        raise


def cannot_emulate(reason):
    (pytest.fail if harness.required() else pytest.skip)(reason)


def pytest_generate_tests(metafunc):
    every = metafunc.config.backends
    native = [b for b in every if b is not backends.REFERENCE]
    for fixture, chosen in [("backend", every), ("native", native)]:
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, chosen, ids=[b.name for b in chosen], indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = quick_cases(items)


def running_on(chosen):
    """Forces a backend, and makes new tensors on its device."""
    device = None if chosen.device_type == "cpu" else chosen.device_type
    torch.set_default_device(device)
    with backends.use(chosen):
        yield chosen
    torch.set_default_device(None)


@pytest.fixture
def backend(request):
    """Each backend in turn, the reference included."""
    yield from running_on(request.param)


@pytest.fixture
def native(request):
    """Each backend that has kernels."""
    yield from running_on(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
