"""Compiles every module of the package whose first line is a `# cython:` directive."""

import os
import sys
from pathlib import Path

if sys.platform != "linux":
    sys.exit(f"shmrt runs only on Linux, since it relies on /dev/shm and Linux's file locks; this is {sys.platform}.")

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

DIRECTIVES = {
    "boundscheck": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        # Shared memory is read through several pointer types, which strict aliasing forbids.
        extra_compile_args=["-O2", "-g0", "-fno-strict-aliasing", "-Wno-sign-compare"],
    )
    for source in sorted(Path("shmrt").rglob("*.py"))
    if source.read_bytes().startswith(b"# cython:")
]

if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    setup(
        ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=DIRECTIVES, nthreads=cores),
        options={"build_ext": {"parallel": cores}},
    )
