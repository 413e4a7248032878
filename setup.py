"""Builds the native kernels with CMake and Ninja, or leaves them out if nothing can compile."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

# What the kernels need of a toolchain, and nothing of ours: if this compiles and our sources do
# not, the fault is ours and the install must fail.
PROBE = """
#include <optional>
typedef float Floats __attribute__((vector_size(16)));
typedef int Ints __attribute__((vector_size(16)));
std::optional<Ints> probe(Floats a, Floats b) {
  return __builtin_convertvector(a < b ? a : b, Ints);
}
"""


def compiles(source: str) -> bool:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-fsyntax-only", "-I", sysconfig.get_path("include"), "-x", "c++", "-"]
    try:
        probe = subprocess.run(compiler + flags, input=source.encode(), capture_output=True)
    except OSError:
        return False
    return probe.returncode == 0


def missing_tool() -> str | None:
    if sys.platform == "win32" or not compiles(PROBE):
        return "no usable C++ compiler (install GCC or Clang)"
    if not compiles("#include <Python.h>"):
        return "no Python.h (install Python's headers, such as python3-dev or python3-devel)"
    return None


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        build = Path(os.environ.get("ORDER_CALIB_BUILD_DIR", self.build_temp)).resolve()
        target = Path(self.get_ext_fullpath(ext.name))
        configure = ["cmake", "-S", str(ROOT), "-B", str(build), "-G", "Ninja"]
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            # Named outright: CMake's cache may hold the one of an earlier isolated build.
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            # The cache may also hold what CMake found out about another Python.
            "-U_Python_*",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DOC_PYBIND11={pybind11.get_include()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure + options, check=True)
        subprocess.run(["cmake", "--build", str(build)], check=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(build / target.name), str(target))


if missing := missing_tool():
    print(f"order_calib: {missing}; installing without kernels", file=sys.stderr)
    setup()
else:
    setup(ext_modules=[Extension("order_calib._native", [])], cmdclass={"build_ext": CMakeBuild})
