"""`shmrt demo`: the whole pipeline, on the public interface.

Workers read text records from an LMDB, turn words into ids in one shared table and count them in another, and stage
each batch of ids. The parent takes the batches in order, as a training loop would.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shmrt
from shmrt.cli import corpus, output
from shmrt.cli.output import counted, size
from shmrt.errors import CorruptDataError

Numbers = NDArray[np.int64]

_BATCH_BYTES = 1 << 17  # of text, so that a batch's words stay in a core's cache
_BYTES_PER_NEW_WORD, _MOST_RESERVED = 64, 400_000  # a guess that spares the tables their first doublings
_PRIVATE_KIB = re.compile(rb"^\S+ ...p .*?^Private_Dirty: +(\d+)", re.M | re.S)
_SKIPS_SHOWN = 3


@dataclass
class Tokenizer:
    """What a worker does with each batch of records."""

    ids: shmrt.DenseHashTable  # by word
    counts: shmrt.DenseHashTable  # by id

    def __call__(self, records: list[tuple[bytes, bytes]]) -> Numbers:
        ids = self.ids.assign_ids(" ".join(map(_text_of, records)).split())
        self.counts.add(ids, 1)
        return ids


def _text_of(record: tuple[bytes, bytes]) -> str:
    key, value = record
    try:
        return value.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise CorruptDataError(
            f"the record {key!r:.80} is not UTF-8 text. `shmrt inspect` shows what an LMDB holds."
        ) from None


def run(path: Path | None, workers: int | None, top: int) -> dict[str, Any]:
    with (
        corpus.opened(path) as text,
        shmrt.DenseHashTable(str, "int64") as ids,
        shmrt.DenseHashTable("int64", "int64") as counts,
    ):
        figures = count_words(text.records, Tokenizer(ids, counts), workers)
        return {
            "source": str(text.source),
            "files": text.files,
            "skipped": text.skipped,
            **figures,
            "vocabulary": len(ids),
            "commonest": _commonest(ids, counts, top),
        }


def count_words(records: shmrt.LMDBDataset, tokenizer: Tokenizer, workers: int | None) -> dict[str, Any]:
    """Fill the tokenizer's tables, and return the figures of the run."""
    began, text_bytes = time.perf_counter(), records.summary()["value_bytes"]
    batch_size = min(max(_BATCH_BYTES * len(records) // max(text_bytes, 1), 1), _BATCH_BYTES // 8)
    for table in (tokenizer.ids, tokenizer.counts):
        table.reserve(min(text_bytes // _BYTES_PER_NEW_WORD, _MOST_RESERVED))
    tally = np.zeros(0, np.int64)
    with (
        shmrt.Loader(
            records, batch_size, num_workers=workers, collate_fn=tokenizer, prefetch_factor=8, start_method="fork"
        ) as loader,
        output.progress("Counting", len(loader)) as advance,
    ):
        for ids in loader:
            tally = _tallied(tally, ids)
            advance(1)
        seconds, figures = time.perf_counter() - began, loader.stats()
        private = [_private_bytes(pid) for pid in figures["worker_pids"]]
    # A killed worker's batch is made again, and so may be counted twice. It is delivered only once.
    if figures["restarts"]:
        tokenizer.counts.replace(np.flatnonzero(tally), tally[tally > 0])
    return {
        "records": len(records),
        "text_bytes": text_bytes,
        "words": int(tally.sum()),
        "workers": figures["workers"],
        "restarts": figures["restarts"],
        "seconds": seconds,
        "records_per_second": len(records) / seconds,
        "words_per_second": tally.sum() / seconds,
        "shared_bytes": tokenizer.ids.stats()["shared_bytes"] + tokenizer.counts.stats()["shared_bytes"],
        "worker_private_bytes": private,
    }


def _tallied(tally: Numbers, ids: Numbers) -> Numbers:
    """The consumer's own count of the ids that it has taken."""
    if (highest := ids.max(initial=-1)) >= len(tally):
        tally = np.pad(tally, (0, 2 * highest + 1 - len(tally)))
    np.add.at(tally, ids, 1)
    return tally


def _private_bytes(pid: int) -> int:
    """The memory that only this process uses: the pages that it has written in mappings that are not shared."""
    with suppress(OSError):  # it may just have been killed
        return 1024 * sum(map(int, _PRIVATE_KIB.findall(Path(f"/proc/{pid}/smaps").read_bytes())))
    return 0


def _commonest(ids: shmrt.DenseHashTable, counts: shmrt.DenseHashTable, top: int) -> list[tuple[str, int]]:
    """Words that are equally common come in alphabetical order, so the list is the same at any number of workers."""
    numbers, totals = counts.export()
    if not (top := min(top, len(totals))):
        return []
    by_id = np.zeros(len(ids), np.int64)
    by_id[numbers] = totals
    least, pairs = np.partition(totals, -top)[-top], list[tuple[str, int]]()
    for words, numbers in ids.export_batches():
        chosen = by_id[numbers] >= least
        pairs += zip(words[chosen].tolist(), by_id[numbers[chosen]].tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:top]


def show(facts: dict[str, Any]) -> None:
    origin = "an LMDB" if facts["files"] is None else counted(facts["files"], "text file")
    restarts = f"; {facts['restarts']:,} died and their work was redone" if facts["restarts"] else ""
    skips = [f"{file} {fault}" for file, fault in facts["skipped"].items()]
    if len(skips) > _SKIPS_SHOWN + 1:
        skips[_SKIPS_SHOWN:] = [f"and {len(skips) - _SKIPS_SHOWN:,} more, which --json lists"]
    digits = max((len(f"{count:,}") for _, count in facts["commonest"]), default=0)
    words = [f"{count:>{digits},}  {word:.80}" for word, count in facts["commonest"]]
    sections = {
        "Source": [f"{facts['source']} ({origin}, {size(facts['text_bytes'])})"],
        "Skipped": skips,
        "Counted": [
            f"{counted(facts['words'], 'word')} in {counted(facts['records'], 'record')}, "
            f"by {counted(facts['workers'], 'worker')} in {facts['seconds']:.2f} s{restarts}"
        ],
        "Speed": [f"{facts['records_per_second']:,.0f} records/s, {facts['words_per_second']:,.0f} words/s"],
        "Vocabulary": [counted(facts["vocabulary"], "distinct word")],
        "Commonest": words,
        "Shared memory": [f"{size(facts['shared_bytes'])}: one copy of the tables, for any number of workers"],
        "Private memory": [f"{size(max(facts['worker_private_bytes'], default=0))} per worker, at most"],
    }
    output.show_fields(
        ("" if row else title, line) for title, lines in sections.items() for row, line in enumerate(lines)
    )
