"""The kernels as sm_75 gets them: with no tensor cores, and with 64 KiB of shared memory."""

from tests.emulator import copies


def test_the_quick_kernel_tests_pass(tmp_path):
    copies.configure(tmp_path, 75)
    copies.build(tmp_path)
    (module,) = (tmp_path / "build" / "emulator").glob("_native*")
    code = module.read_bytes()
    assert b".target sm_75" in code
    assert b"\tmma.sync" not in code
    done = copies.run_quick_tests(tmp_path, "tests/ops", "tests/nn", "--cases=30")
    assert done.returncode == 0, done.stdout
