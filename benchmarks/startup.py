"""What importing shmrt costs beside importing NumPy."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import Cost, case

SOURCE = """
import time
start = time.perf_counter()
import numpy
middle = time.perf_counter()
{}
print((time.perf_counter() - middle) / (middle - start))
"""


def share_of_numpy(statement):
    with tempfile.TemporaryDirectory() as cache:  # both sides load bytecode, as installed packages do
        command = [sys.executable, "-X", f"pycache_prefix={cache}", "-c", SOURCE.format(statement)]
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        return statistics.median(float(subprocess.check_output(command, env=environment)) for _ in range(12))


@case
def imports():
    share = share_of_numpy("import shmrt")
    yield Cost("`import shmrt`", f"{share:.0%} of `import numpy`", "under 33%", share < 1 / 3)
    for name in ("DenseHashTable", "OrderedStagingMap", "Loader"):
        yield Cost(
            f"`from shmrt import {name}`", f"{share_of_numpy(f'from shmrt import {name}'):.0%} of `import numpy`"
        )
