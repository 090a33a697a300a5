"""What `import shmrt` gives, and what it says when it cannot work."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shmrt
from shmrt.extras import require
from tests.support.processes import run_python

PACKAGE = Path(shmrt.__file__).parent


def test_editors_see_the_names_that_load_lazily():
    imports = [
        node for node in ast.walk(ast.parse(Path(shmrt.__file__).read_text())) if isinstance(node, ast.ImportFrom)
    ]
    typed = {alias.name: node.module for node in imports for alias in node.names if alias.asname}
    assert typed == shmrt._HOMES | dict.fromkeys(shmrt._SUBMODULES, "shmrt")
    assert all(getattr(shmrt, name).__name__ == name for name in shmrt.__all__)
    assert (PACKAGE / "py.typed").exists()


def test_no_public_name_loads_an_extra_or_the_command_line():
    loaded = run_python("import sys; from shmrt import *; print(*sys.modules)").split()
    assert not {"click", "rich", "torch", "ray", "pyarrow", "PIL", "scipy", "google.protobuf", "cython"} & set(loaded)


def test_every_error_is_also_a_built_in():
    bases = {"ShmrtError", "RemovedEntryError"}
    for error in (getattr(shmrt, name) for name in shmrt.__all__ if name.endswith("Error") and name not in bases):
        built_ins = {base for base in error.__mro__ if base.__module__ == "builtins"}
        assert issubclass(error, shmrt.ShmrtError) and built_ins > {Exception, BaseException, object}


def test_missing_extra_names_the_command():
    with pytest.raises(ImportError, match=r"pip install '\.\[images\]'"):
        require("no_such_package.image", extra="images")


@pytest.mark.parametrize(("prelude", "advice"), [("", "make build"), ("sys.platform = 'darwin'", "only on Linux")])
def test_unbuilt_checkout_and_other_systems_get_one_line(tmp_path, prelude, advice):
    shutil.copytree(PACKAGE, tmp_path / "shmrt", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    source = f"import sys\n{prelude}\nimport shmrt"
    done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: shmrt") and advice in done.stderr.splitlines()[-1]
