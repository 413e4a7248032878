"""Each way of installing, with build isolation, gives a copy that runs outside the checkout."""

import os
import sys
import sysconfig

import pytest

from tests.install.project import copy_project, run

PROBE = "import torch, order_calib as oc; print(oc.__file__, oc.backend(oc.sort(torch.rand(3))[0]))"
CPU_ONLY = {"CMAKE_ARGS": "-DOC_CUDA=OFF"}


@pytest.fixture
def source(tmp_path):
    return copy_project(tmp_path / "source")


def install(what, site, **options):
    return run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, what, **options
    )


def probe(site):
    # Without -S, the editable install would lend the checkout's native module.
    folders = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    done = run(sys.executable, "-S", "-c", PROBE, cwd=site.parent, PYTHONPATH=folders)
    path, backend, *_ = done.stdout.split()
    assert path.startswith(str(site))
    return backend, done.stderr


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", source, TORCH_CUDA_ARCH_LIST="9.0")
    (wheel,) = source.glob("dist/*.whl")
    install(wheel, tmp_path / "site")
    assert probe(tmp_path / "site")[0].startswith("cpu")
    assert (
        "agrees"
        in run(tmp_path / "site/bin/order-calib", "check", PYTHONPATH=str(tmp_path / "site")).stdout
    )


def test_a_git_url(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    install(f"git+{source.as_uri()}", tmp_path / "site", **CPU_ONLY)
    assert probe(tmp_path / "site")[0].startswith("cpu")


def test_without_a_compiler_it_runs_on_the_reference(source, tmp_path):
    install(source, tmp_path / "site", CXX="false")
    backend, warnings = probe(tmp_path / "site")
    assert backend == "reference"
    assert warnings.count("has no native kernels (") == 1


def test_a_compile_error_fails_the_install(source, tmp_path):
    (source / "csrc/core/args.h").write_text("#error broken on purpose")
    done = install(source, tmp_path / "site", check=False, **CPU_ONLY)
    assert done.returncode and "broken on purpose" in done.stderr
