"""The commands, each as a whole process, beside the short script that one would write without shmrt."""

import compileall
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import shmrt
from benchmarks.harness import OURS, case, compare, timed
from shmrt.cli import corpus, demo

COUNTER = """
import collections, json, pathlib, sys
counts = collections.Counter()
for file in pathlib.Path(sys.argv[1]).iterdir():
    counts.update(file.read_text("utf-8-sig").split())
print(json.dumps({"vocabulary": len(counts), "commonest": counts.most_common(10)}))
"""
PICKLE_A_DICT = """
import pickle, sys
tokens = open(sys.argv[1], encoding="utf-8").read().split("\\n")
with open(sys.argv[2], "wb") as file:
    pickle.dump(dict(zip(tokens, range(len(tokens)))), file)
"""
GET_FROM_PICKLE = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[sys.argv[2]])"


# As pip does. Otherwise, where Python may not write bytecode, each command would compile shmrt's source anew.
compileall.compile_dir(shmrt.__path__[0], quiet=1)


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def standard_library():
    """Its text, as the demo packs it."""
    with corpus.opened(None) as text:
        return list(text.records.values())


@contextmanager
def text_folder(copies):
    with tempfile.TemporaryDirectory() as folder:
        for number, text in enumerate(standard_library() * copies):
            Path(folder, f"{number}.txt").write_bytes(text)
        yield folder


def whole_demo(work, copies, rounds):
    def answer(printed):
        facts = json.loads(printed)
        return facts["vocabulary"], facts["commonest"]

    with text_folder(copies) as folder:
        contenders = {
            "collections.Counter": timed(lambda: python("-c", COUNTER, folder), answer),
            OURS: timed(lambda: python("-m", "shmrt", "demo", folder, "--json"), answer),
        }
        megabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) // 10**6
        return compare(work, "MB", megabytes, contenders, target=1, rounds=rounds)


@case
def demo_small():
    yield whole_demo("`shmrt demo` on the standard library, with start-up and packing", 1, 5)


@case
def demo_large():
    yield whole_demo("`shmrt demo` on twenty copies of it", 20, 2)


@case
def counting():
    """The demo's pipeline alone: both sides read the same LMDB."""

    def with_counter():
        counts = Counter()
        for text in records.values():
            counts.update(text.decode().split())
        return len(counts), counts.total()

    def with_shared_tables():
        with shmrt.DenseHashTable(str, "int64") as ids, shmrt.DenseHashTable("int64", "int64") as counts:
            words = demo.count_words(records, demo.Tokenizer(ids, counts), None)["words"]
            return len(ids), words

    with corpus.opened(None) as text:
        records = text.records
        contenders = {"collections.Counter": timed(with_counter), OURS: timed(with_shared_tables)}
        yield compare("Count the words in an LMDB", "words", with_counter()[1], contenders, target=1)


@case
def load_and_get():
    count, container = 1_000_000, f"benchmark-{os.getpid()}"
    with tempfile.TemporaryDirectory() as folder:
        tokens, pickled, where = Path(folder, "tokens.txt"), Path(folder, "dict.pickle"), ("--container", container)
        tokens.write_text("\n".join(f"token{number * 7919}" for number in range(count)))
        try:
            contenders = {
                "a pickled dict": timed(
                    lambda: python("-c", PICKLE_A_DICT, tokens, pickled),
                    lambda _: len(pickle.loads(pickled.read_bytes())),
                ),
                OURS: timed(
                    lambda: python("-m", "shmrt", "load", "words", tokens, "--json", *where),
                    lambda printed: json.loads(printed)["entries"],
                ),
            }
            yield compare("`shmrt load` a vocabulary of 1M tokens", "tokens", count, contenders, target=1, rounds=3)
            contenders = {
                "a pickled dict": timed(lambda: python("-c", GET_FROM_PICKLE, pickled, "token7919")),
                OURS: timed(lambda: python("-m", "shmrt", "get", "words", "token7919", *where)),
            }
            yield compare("`shmrt get` one of them", "commands", 1, contenders, target=1)
        finally:
            shmrt.reset(container)
