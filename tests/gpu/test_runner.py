"""tools/gpu.py reports no false success, and leaves no process behind. These need no GPU."""

import json
import select
import subprocess
import sys

import pytest

from tools import gpu


def stage(code, **options):
    return gpu.Stage([[sys.executable, "-c", code]], **options)


def outcomes(folder):
    return {k: v["outcome"] for k, v in json.loads((folder / "results.json").read_text()).items()}


def test_nothing_runs_on_the_reference_and_no_old_success_stands(tmp_path):
    assert gpu.run_all({}, {"headline": stage("")}, tmp_path, 60) == 0
    backend = stage(gpu.ASSERT_BACKEND, environment={"ORDER_CALIB_BACKEND": "reference"})
    assert gpu.run_all({"backend": backend}, {"headline": stage("")}, tmp_path, 60) == 1
    assert outcomes(tmp_path) == {"backend": "failed", "headline": "unfinished: not reached"}


def test_one_deadline_holds_for_all_stages(tmp_path):
    chosen = {"slow": stage("import time; time.sleep(600)"), "next": stage("")}
    assert gpu.run_all({}, chosen, tmp_path, 0.2) == 2
    assert outcomes(tmp_path)["next"] == "unfinished: no time was left"


@pytest.mark.parametrize(("optional", "status"), [(True, 0), (False, 1)])
def test_only_a_sanitizer_may_be_absent(tmp_path, optional, status):
    absent = gpu.Stage([[str(tmp_path / "absent")]], optional=optional)
    assert gpu.run_all({}, {"absent": absent}, tmp_path, 60) == status


def test_termination_ends_children_and_theirs():
    code = (
        "import sys; from tools import gpu; gpu.exit_on_termination(); "
        "gpu.call(['sh', '-c', 'sleep 600 & sleep 0.2; echo started; wait'], {}, sys.stdout, 600)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=gpu.ROOT, stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline() == b"started\n"
        run.terminate()
        # The pipe ends only when every process that holds it has.
        assert select.select([run.stdout], [], [], 30)[0]
        assert run.stdout.read() == b""
