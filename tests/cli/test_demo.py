import contextlib
import json
import os
import random
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest

import shmrt
from shmrt.cli import corpus, demo
from tests.cli.command import COMMAND, eventually, failure, on_terminal, run, run_json
from tests.support.processes import PATIENCE, segment_files

EVERY_WORD = ("--top", 10**9)


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The demo's temporary folder, which must be empty again afterwards."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.iterdir())


def prose(words, seed=0):
    draw = random.Random(seed)
    return "".join(f"wörd{int(draw.paretovariate(0.3))}" + draw.choice("   \n\t") for _ in range(words))


def folder_of(tmp_path, files):
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return tmp_path


@pytest.mark.parametrize("workers", [1, 3])
def test_counts_equal_a_counter(tmp_path, workers):
    files = {f"part {n % 3}/{n}.txt": prose(4000 * n, n) for n in range(9)}
    facts = run_json("demo", folder_of(tmp_path, files), "--workers", workers, *EVERY_WORD)
    expected = Counter(" ".join(files.values()).split())
    assert dict(facts["commonest"]) == expected
    assert [count for _, count in facts["commonest"]] == sorted(expected.values(), reverse=True)
    assert (facts["vocabulary"], facts["words"], facts["files"]) == (len(expected), expected.total(), 9)
    assert len(facts["worker_private_bytes"]) == facts["workers"] == workers
    assert min(facts["shared_bytes"], facts["records_per_second"], *facts["worker_private_bytes"]) > 0


def test_default_is_the_standard_library():
    facts = run_json("demo")
    assert facts["source"] == os.path.dirname(os.__file__)
    assert facts["files"] > 300 and "def" in dict(facts["commonest"])


@pytest.mark.parametrize("inside", ["", "data.mdb", ".."])
def test_users_lmdb(tmp_path, inside):
    lines = prose(20_000).split("\n")
    shmrt.write_lmdb(tmp_path / "texts", ["\ufeff" + lines[0], *lines[1:]])
    facts = run_json("demo", tmp_path / "texts" / inside, *EVERY_WORD)
    assert dict(facts["commonest"]) == Counter(" ".join(lines).split())
    assert facts["records"] == len(lines)


def test_an_lmdb_without_words(tmp_path):
    shmrt.write_lmdb(tmp_path, [])
    assert "0 words in 0 records" in run("demo", tmp_path)


def test_files_as_users_save_them(tmp_path):
    files = {
        "Bücher [red]/crlf.txt": "one two\r\nthree\r\n",
        "bom.txt": "\ufeffone two",
        "mac.txt": "one\rtwo\r",
        "empty.txt": "",
        "photo.png": b"\x89PNG\r\n\x1a\n one",
        "zeros.bin": b"one \0\0",
        "wide.txt": "one".encode("utf-16"),
        "late.txt": b"one " * corpus.RECORD_BYTES + b"caf\xe9",
        ".git/HEAD": "one",
    }
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    facts = run_json("demo", folder_of(tmp_path, files))
    assert facts["commonest"] == [["one", 3], ["two", 3], ["three", 1]]
    assert sorted(Path(file).name for file in facts["skipped"]) == ["late.txt", "photo.png", "wide.txt", "zeros.bin"]
    assert facts["files"] == 4


@pytest.mark.parametrize("held_bytes", [0, 1000])
def test_records_are_cut_only_between_words(tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(corpus, "RECORD_BYTES", 4)
    monkeypatch.setattr(corpus, "_HELD_BYTES", held_bytes)
    draw = random.Random(1)
    files = {f"{n:03}": "".join(draw.choices("aaaé \n\u3000", k=n % 40)) for n in range(200)}
    with corpus.opened(folder_of(tmp_path, files | {"bad": b"some good words, then \xff"})) as text:
        words = [word for value in text.records.values() for word in value.decode().split()]
    assert words == " ".join(files.values()).split()


def test_bad_paths_get_one_line_and_change_nothing(tmp_path):
    folder_of(tmp_path, {"notes.txt": "no database", "pictures/a.png": b"\x89PNG"})
    (tmp_path / "empty").mkdir()
    shmrt.write_lmdb(tmp_path / "images", {"first": b"text", "second": b"\xff\xd8"})
    before = sorted(tmp_path.rglob("*"))
    assert "does not exist" in failure("demo", tmp_path / "missing")
    assert "not an LMDB" in failure("demo", tmp_path / "notes.txt")
    assert "no UTF-8 text" in failure("demo", tmp_path / "empty")
    assert "a.png' is not UTF-8" in failure("demo", tmp_path / "pictures")
    assert "b'second' is not UTF-8" in failure("demo", tmp_path / "images")
    assert "--workers" in failure("demo", "--workers", 0, status=2)
    assert sorted(tmp_path.rglob("*")) == before


def test_terminal_shows_progress_then_plain_text(tmp_path):
    with on_terminal("demo", folder_of(tmp_path, {"a.txt": "[bold]x[/] \x1b]0;title\x07"})) as terminal:
        shown = terminal.wait_for()
    for part in (
        "Packing",
        "Counting",
        "records/s",
        "2 distinct words",
        "[bold]x[/]",
        r"\x1b]0;title\x07",
        "per worker",
    ):
        assert part in shown
    assert "\x07" not in shown


class DyingTokenizer(demo.Tokenizer):
    """Is killed once, at the worst moment: the batch is counted but not staged."""

    def __call__(self, records):
        ids = super().__call__(records)
        if not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ids


def test_a_batch_that_is_made_again_counts_once(tmp_path):
    texts = [prose(5000, seed) for seed in range(12)]
    shmrt.write_lmdb(tmp_path / "texts", texts)
    with (
        shmrt.LMDBDataset(tmp_path / "texts") as records,
        shmrt.DenseHashTable(str, "int64") as ids,
        shmrt.DenseHashTable("int64", "int64") as counts,
    ):
        tokenizer = DyingTokenizer(ids, counts)
        tokenizer.mark = tmp_path / "died"
        assert demo.count_words(records, tokenizer, 2)["restarts"] >= 1
        assert {word: counts[number] for word, number in ids.items()} == Counter(" ".join(texts).split())


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    text = prose(100_000)
    folder = folder_of(tmp_path_factory.mktemp("long"), {f"{n}.txt": text for n in range(40)})
    return folder, {word: 40 * count for word, count in Counter(text.split()).items()}


def start(folder):
    command = [*COMMAND, "demo", folder, "--workers", "2", "--json", *map(str, EVERY_WORD)]
    command = ["env", "--default-signal=INT", *command]  # a suite that runs in the background passes it on as ignored
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def test_a_worker_killed_from_outside(long_job):
    with start(long_job[0]) as job:
        eventually(job.children)[0].kill()
        printed, errors = job.communicate(timeout=PATIENCE)
    facts = json.loads(printed)
    assert (errors, facts["restarts"], dict(facts["commonest"])) == ("", 1, long_job[1])


def writes_in(job, folder):
    """The file has no name yet, so only a descriptor shows it."""
    with contextlib.suppress(FileNotFoundError):  # it closes others meanwhile
        return any(link.readlink().match(f"{folder}/*/#*") for link in Path(f"/proc/{job.pid}/fd").iterdir())


@pytest.mark.parametrize("stage", ["packing", "counting"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(long_job, scratch, stage, number):
    before = segment_files()
    with start(long_job[0]) as job:
        eventually(lambda: job.children() or (stage == "packing" and writes_in(job, scratch)))
        os.killpg(job.pid, number)
        assert job.communicate(timeout=PATIENCE) == ("", "")
        assert job.returncode == 128 + number
    assert segment_files() == before
