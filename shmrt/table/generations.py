"""How large a table's generations are, and how one follows another.

Invariant: the part that a gate names is whole. Parts are made, extended, published and removed only under the
rebuilding lock, and its holder retires (views.py) and removes every part that no gate names.
    grow      make a part; lock the stripes; copy the entries; NAME IT IN THE GATE; unlock; remove the old part
    extend    reserve more pages for the heap; RAISE `reserved`
    replace   under the replacing lock, fill a draft as any table; NAME IT IN THE LIVE GATE; remove the old part
A death before the step in capitals leaves the old contents, and after it the new. `is_untidy` is set first and
cleared last, and while it is set every user of the table looks now and then for a spare part to remove.
"""

import math
import os
import resource
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shmrt.errors import CorruptDataError, InvalidArgumentError, SharedMemoryFullError, SystemLimitError
from shmrt.memory.mapping import round_up
from shmrt.memory.segment import Segment
from shmrt.table.schema import MOST_BUCKETS, Items
from shmrt.table.store import GROUP_SLOTS, MOST_STRIPES, STRIPE_BYTES, Store
from shmrt.table.views import HEAD_BYTES, Part, View

FULLEST = 0.85  # of the slots; a higher max_load_factor gets spare ones, since probes lengthen steeply past this
BUCKETS_A_STRIPE = 1024  # at least, so that chance fills the stripes evenly
LARGEST_STRIPE = 4 << 30  # bytes that a tally can point into
MIB = 1 << 20
REPLACING, REBUILDING = True, False


class Keeper:
    """Makes and removes the parts of one table, for its stores."""

    def __init__(self, segment: Segment, keys: Items, values: Items | None) -> None:
        self._segment, self._attachment, self._codecs = segment, segment.attachment, (keys, values)
        self._initial_buckets: int = segment.header.spec["initial_num_buckets"]
        self._load_factor: float = segment.header.spec["max_load_factor"]

    def store(self, *, is_draft: bool = False) -> Store:
        return Store(self._attachment, self, *self._codecs, is_draft)

    def begin(self, store: Store) -> None:
        """Give a new table its root and its first generation."""
        store.format(_random_word())
        store.publish(self._create(store, self._initial_buckets, 0, _random_word()))

    def open(self, store: Store, number: int) -> Part | None:
        """None if that generation has been superseded meanwhile."""
        mapping = self._segment.open_part(number, 1)
        if mapping is not None:
            header = Part(self._attachment, number, mapping).header if mapping.size >= HEAD_BYTES else None
            if header is None or not self._is_sound(header, mapping.size):
                # The heap may have grown between the two looks.
                again = self._segment.open_part(number, 1)
                if again is None or again.size != mapping.size:
                    return None
                raise self._damaged("its header fails its checks")
            if header["span"] > mapping.size:
                mapping = self._segment.open_part(number, header["span"])
        if mapping is None:
            self._segment.check()
            if number in store.part_numbers:
                raise self._damaged("the segment with its entries has been deleted")
            return None
        return store.adopt(Part(self._attachment, number, mapping))

    def _is_sound(self, header: dict[str, Any], size: int) -> bool:
        plan = header["plan"]
        return bool(
            header["checksum"] == _checksum(plan, header["salt"], header["span"])
            and plan["heap_start"] <= header["top"] <= size
            and plan["heap_start"] <= header["reserved"] <= min(size, header["span"])
        )

    def _damaged(self, cause: str) -> CorruptDataError:
        return CorruptDataError(f"{self._segment.header.label} is damaged: {cause}. Unlink it and build it again.")

    def make_room(
        self,
        store: Store,
        view: View,
        entries: int,
        heap_bytes: int = 0,
        *,
        is_crowded: bool = False,
        has_begun: bool = False,
    ) -> None:
        """Fit `entries` in all, and `heap_bytes` more, unless another process has moved on from `view`."""
        try:
            self._rebuilding(store, lambda: self._make_room(store, view, entries, heap_bytes, is_crowded))
        except SharedMemoryFullError as error:
            if not has_begun:
                raise
            message = str(error.strerror).replace("Nothing was changed.", "Part of the batch has been written.")
            raise SharedMemoryFullError(error.errno, message) from None

    def _make_room(self, store: Store, view: View, entries: int, heap_bytes: int, is_crowded: bool) -> None:
        if view.number not in store.part_numbers:
            return
        header = view.header
        buckets, heap_start = header["plan"]["buckets"], header["plan"]["heap_start"]
        while int(buckets * self._load_factor) < entries and buckets <= MOST_BUCKETS:
            buckets *= 2
        end = header["top"] + heap_bytes
        if buckets > header["plan"]["buckets"] or is_crowded or end > header["span"]:
            self._rebuild(store, view, buckets, heap_bytes, _random_word() if is_crowded else header["salt"])
        elif end > header["reserved"]:
            # Free lists serve one size each, so when sizes drift they fill with what nobody wants.
            if header["top"] - heap_start - view.live_bytes > max(view.live_bytes, heap_start // 4, MIB):
                with suppress(SharedMemoryFullError):
                    return self._rebuild(store, view, buckets, heap_bytes, header["salt"])
            try:
                self._extend(view, min(_with_slack(heap_start, end - heap_start), header["span"]))
            except SharedMemoryFullError:
                self._extend(view, round_up(end, os.sysconf("SC_PAGE_SIZE")))

    def _extend(self, view: View, size: int) -> None:
        if self._segment.extend_part(view.number, view.header["reserved"], size):
            view.set_reserved(size)
        else:
            self._segment.check()
            raise self._damaged("the segment with its entries has been deleted")

    def _rebuild(self, store: Store, old: View, buckets: int, heap_bytes: int, salt: int) -> None:
        kept = old.live_bytes
        while not store.migrate(old, self._create(store, buckets, kept + heap_bytes, salt)):
            self._sweep(store)  # the keys clustered, or the heap held more than it said
            kept, salt = old.header["top"] - old.header["plan"]["heap_start"], _random_word()

    def _create(self, store: Store, buckets: int, heap_bytes: int, salt: int) -> Part:
        plan = self._plan(store, buckets)
        if buckets > MOST_BUCKETS or plan["stripe_groups"] * store.group_bytes > LARGEST_STRIPE:
            raise InvalidArgumentError(
                f"{self._segment.header.label} would need {buckets:,} buckets at max_load_factor={self._load_factor}, "
                "which is more than a table can have. Raise max_load_factor, or split the keys among several tables."
            )
        size = span = plan["heap_start"]
        if store.heap_bytes_per_entry:  # spare address space, unless it is rationed, saves the heap from being copied
            size = _with_slack(size, heap_bytes)
            expected = min(
                (plan["limit"] + MOST_STRIPES) * store.heap_bytes_per_entry * 9 // 8, max(32 * size, 256 * MIB)
            )
            if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
                expected = 0
            span = round_up(size + max(heap_bytes, expected, 16 * MIB), 2 * MIB)
        number = store.draw_part_number()
        created = self._segment.create_part(number, size)
        if (mapping := self._segment.open_part(number, span) if span > size else created) is None:
            self._segment.check()
            raise self._damaged("a new segment was deleted at once")
        part = Part(self._attachment, number, mapping, pin=created)  # which keeps it held until the table is named
        part.write_header(plan, salt, span, _checksum(plan, salt, span), size)
        return store.adopt(part, is_new=True)

    def _plan(self, store: Store, buckets: int) -> dict[str, int]:
        limit = int(buckets * self._load_factor)
        stripes = min(max(buckets // BUCKETS_A_STRIPE, 1), MOST_STRIPES)
        # While a table fits the processor's cache, second probes are most of what a lookup can save, and room is cheap.
        fullest = 0.6 if buckets <= 2**18 and not store.heap_bytes_per_entry else FULLEST
        groups = math.ceil(max(buckets, limit / fullest) / GROUP_SLOTS / stripes) | 1
        size = round_up(HEAD_BYTES + stripes * STRIPE_BYTES, 128) + stripes * groups * store.group_bytes
        return {
            "buckets": buckets,
            "limit": limit,
            "stripe_bits": stripes.bit_length() - 1,
            "stripe_groups": groups,
            "heap_start": round_up(size, 256),
        }

    def replace(self, store: Store, fill: Callable[[Store], None]) -> None:
        """Have `fill` write to an empty draft, and make that the contents."""
        draft = self.store(is_draft=True)

        def start() -> None:
            draft.publish(None)
            self._sweep(store)
            try:
                draft.publish(self._create(draft, self._initial_buckets, 0, _random_word()))
            except SharedMemoryFullError:  # `clear` is the remedy for that, so it must get by with little
                draft.publish(self._create(draft, 1, 0, _random_word()))

        def finish() -> None:
            store.publish(draft.current().part)
            draft.publish(None)

        def run() -> None:
            self._rebuilding(store, start)
            fill(draft)
            self._rebuilding(store, finish)

        try:
            store.holding(REPLACING, run)
        finally:
            self.tidy(store)

    def tidy(self, store: Store) -> None:
        """Remove what a process that died in a rebuild or a replacement has left. Never waits."""
        if store.is_untidy:
            self._rebuilding(store, lambda: None, wait=False)

    def _rebuilding(self, store: Store, action: Callable[[], None], *, wait: bool = True) -> None:
        def run() -> None:
            if store.is_untidy:
                self._sweep(store)
            store.is_untidy = True
            try:
                action()
            finally:
                self._sweep(store)
                store.is_untidy = store.part_numbers[1] != 0

        store.holding(REBUILDING, run, wait)

    def _sweep(self, store: Store) -> None:
        if store.part_numbers[1]:  # a draft is abandoned if its lock can be had
            store.holding(REPLACING, lambda: self.store(is_draft=True).publish(None), wait=False)
        for number in set(self._segment.part_numbers()).difference(store.part_numbers):
            with suppress(SystemLimitError):  # with no descriptor to spare, it goes with its last mapping
                if (mapping := self._segment.open_part(number)) and mapping.size >= HEAD_BYTES:
                    Part(self._attachment, number, mapping).retire()
            self._segment.remove_part(number)


def _with_slack(heap_start: int, heap_bytes: int) -> int:
    """A part's size. Growing in place is cheap, so the steps are small; they end on huge pages once those matter."""
    size = heap_start + heap_bytes + max(min(heap_bytes, MIB // 4), heap_bytes // 32)
    return round_up(size, 2 * MIB if heap_bytes > 4 * MIB else os.sysconf("SC_PAGE_SIZE"))


def _checksum(plan: dict[str, int], salt: int, span: int) -> int:
    return zlib.crc32(repr((sorted(plan.items()), salt, span)).encode())


def _random_word() -> int:
    return int.from_bytes(os.urandom(8))
