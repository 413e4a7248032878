"""Writes the sdist to dist/, and a wheel built from it for each Python that is found.

`make wheel` runs this in an environment that has the compiler, pip, build and auditwheel.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.prefix) / "bin"
COMPILER = TOOLS / "x86_64-conda-linux-gnu-g++"
PLATFORM = "manylinux_2_28_x86_64"
PYTHONS = ["python3.10", "python3.11", "python3.12", "python3.13", "python3.14"]
# Prints the interpreter's path, if it has its headers.
PROBE = """
import os, sys, sysconfig
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
print(sys.executable)
"""
# These would narrow the wheels to this machine, or make them need more than the platform has.
UNSET = ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")


def find_python(name: str) -> str | None:
    """A name on the PATH may be a version manager's stub, which does not run."""
    if not shutil.which(name):
        return None
    found = subprocess.run([name, "-c", PROBE], capture_output=True, text=True)
    return found.stdout.strip() or None


def main() -> None:
    pythons = {name: find_python(name) for name in PYTHONS}
    if not any(pythons.values()):
        sys.exit(f"None of {', '.join(PYTHONS)} is on the PATH, with its headers.")
    work = ROOT / "build" / "wheel"
    dist = ROOT / "dist"
    # setuptools would add the files that an earlier build listed in the egg-info.
    for folder in (work, dist, ROOT / "order_calib.egg-info"):
        shutil.rmtree(folder, ignore_errors=True)

    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    environment |= {
        "CXX": str(COMPILER),
        "CUDAHOSTCXX": str(COMPILER),
        "CMAKE_ARGS": f"-DOC_WHEEL=ON {os.environ.get('CMAKE_ARGS', '')}",
        # Every Python builds in this one folder, so only the binding is compiled again.
        "ORDER_CALIB_BUILD_DIR": str(work / "native"),
        "PATH": os.pathsep.join([os.environ["PATH"], str(TOOLS)]),
    }

    def run(module: str, *arguments: object) -> None:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        subprocess.run(command, env=environment, cwd=work, check=True)

    work.mkdir(parents=True)
    run("build", "--sdist", "--outdir", dist, ROOT)
    (sdist,) = dist.iterdir()
    with tarfile.open(sdist) as archive:
        archive.extractall(work, filter="data")
    source = work / sdist.name.removesuffix(".tar.gz")

    for python in filter(None, pythons.values()):
        run("pip", "--python", python, "wheel", "--verbose", "--no-deps", "--no-cache-dir", source)
    for wheel in sorted(work.glob("*.whl")):
        # torch brings libgomp. A second copy would start a second pool of threads.
        options = ["--plat", PLATFORM, "--only-plat", "--exclude", "libgomp.so.1"]
        run("auditwheel", "repair", *options, "--wheel-dir", dist, wheel)

    for file in sorted(dist.iterdir()):
        print(f"{file.stat().st_size / 1e6:6.1f} MB  {file.relative_to(ROOT)}")
    if missing := [name for name, python in pythons.items() if not python]:
        print(f"No wheel for {', '.join(missing)}: not on the PATH, or without headers.")


if __name__ == "__main__":
    main()
