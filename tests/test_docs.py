"""The manual's examples run, its links lead somewhere, and it mentions every public name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shmrt
from tests.support.processes import loopback_only

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def runnable(page):
    is_heavy = re.search(r"\b(import|from) (shmrt\.)?(torch|tensorflow|ray)\b", examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.heavy] if is_heavy else [])


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", [runnable(page) for page in GUIDES if examples(page)])
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    prefix = loopback_only() if re.search(r"\bray\b", examples(page)) else []
    environment = os.environ | {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}  # Ray writes to the home folder
    command = [*prefix, sys.executable, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", GUIDES + REFERENCE, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.(?:md|svg))(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_reference_covers_every_public_name():
    text = "".join(page.read_text() for page in REFERENCE)
    assert [name for name in shmrt.__all__ if not re.search(rf"\b{name}\b", text)] == []
