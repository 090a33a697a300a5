# cython: language_level=3
"""The table's index, and the protocol that lets readers go without a lock.

A group is a word of seven tags, a state word and seven slots: two cache lines, for integer pairs. A slot is one or two
key words and a value word. Longer keys and values lie in the heap, and the word is their offset. A key's hash picks its
stripe, its home group there, its tag, and one of eight lanes. If the home is full the key goes on through the stripe,
in steps that depend on the lane, and each group counts in its state word the keys that passed it in each lane. So a
probe ends at the first count of zero, removal needs no tombstone, and an entry never moves within a generation.

Invariant: a slot whose tag is set holds a whole entry, and nothing that it points to changes. Only the holder of the
stripe's lock writes (changes.py), and each change takes effect with one store:
    insert      raise the counts on the way; bump the version; fill the slot; SET THE TAG         (release: entry)
    overwrite   fill a new record, if any; STORE THE VALUE WORD; bump the version; free the old   (release: entry)
    remove      CLEAR THE TAG; bump the version; free the records; lower the counts
The version, in the state word, moves before anything that the group once pointed to is reused   (release: reuse).
A reader loads the state, reads, and accepts what it read if the state is the same                (acquire: reuse).
It may meet reused memory before that, so it checks each offset against the reserved pages.

There is no state of "being written", so a reader never waits for a writer, even a stopped or dead one. A death leaves
at worst a count that is too high, which lengthens a probe, or a record that nothing points to. The next generation
has neither. A generation that has been superseded stays as it is, so a call can finish in the one it began in.

All loops over groups are in this one module, because Cython cannot inline a call into another.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint16_t, uint64_t
from cython.cimports.libc.string import memcmp
from cython.cimports.shmrt.memory.libc import ACQUIRE, RELAXED, RELEASE, compiler_fence, fence, load, prefetch, store
from cython.cimports.shmrt.table.heap import prefetch_records, record_at
from cython.cimports.shmrt.table.layout import (
    ABSENT,
    ADD,
    AHEAD,
    BURST,
    DONE,
    FIRST_SLOT,
    IN_SLOT,
    REACH,
    SLOTS,
    SPILLED,
    STALE,
    STATE,
    TAGS,
    Block,
    Generation,
    Items,
    Key,
    Place,
    Progress,
    Status,
    Words,
    add_overflows,
    trailing_zeros,
    uint128_t,
)
from cython.cimports.shmrt.table.stripes import set_tally


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _fold(one: uint64_t, other: uint64_t) -> uint64_t:
    product: uint128_t = cython.cast(uint128_t, one) * other
    return cython.cast(uint64_t, product) ^ cython.cast(uint64_t, product >> 64)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _mix(salt: uint64_t, first: uint64_t, second: uint64_t) -> uint64_t:
    """Two rounds, since one leaves patterns in strided keys. New contents get a new salt, so that the order in which
    one table lists its keys means nothing to another.
    """
    mixed: uint64_t = _fold(first ^ salt, cython.cast(uint64_t, 0x9E3779B97F4A7C15))
    return _fold(mixed ^ second, cython.cast(uint64_t, 0xD6E8FEB86659FD93))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash(generation: cython.pointer[Generation], first: uint64_t, second: uint64_t) -> uint64_t:
    """A spilled key's second word is an offset, which says nothing about the key."""
    is_offset: cython.bint = generation.form.spills & (second >> 56 == SPILLED)
    return _mix(generation.salt, first, 0 if is_offset else second)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def hash_keys(
    generation: cython.pointer[Generation], count: cython.size_t, firsts: Words, seconds: Words, hashes: Words
) -> cython.void:
    salt: uint64_t = generation.salt
    i: cython.size_t
    if generation.form.key_words == 1:
        for i in range(count):
            hashes[i] = _mix(salt, firsts[i], 0)
    else:
        for i in range(count):
            hashes[i] = _hash(generation, firsts[i], seconds[i])


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def hash_slot(generation: cython.pointer[Generation], slot: Words) -> uint64_t:
    """The hash of the key in `slot`, which may belong to another generation of the table."""
    return _hash(generation, load(slot, RELAXED), load(slot + 1, RELAXED) if generation.form.key_words == 2 else 0)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _scale(hash: uint64_t, count: uint64_t) -> uint64_t:
    return cython.cast(uint64_t, cython.cast(uint128_t, hash) * count >> 64)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _home_group(generation: cython.pointer[Generation], hash: uint64_t) -> Words:
    """The hash's top bits pick the stripe and the group. Its lowest seven are the tag, and the next three the lane."""
    return generation.groups + _scale(hash, generation.group_count) * generation.form.group_words


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def next_group(generation: cython.pointer[Generation], group: Words, hash: uint64_t) -> Words:
    """Where a probe goes after `group`."""
    stripe_words: uint64_t = generation.stripe_groups * generation.form.group_words
    end: Words = generation.groups + ((hash >> 32 >> generation.stripe_shift) + 1) * stripe_words
    group += generation.form.group_words << (hash >> 7 & 7)
    while group >= end:
        group -= stripe_words
    return group


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _matching_tags(tags: uint64_t, hash: uint64_t) -> uint64_t:
    """The high bit of each byte that may hold this hash's tag. The lowest is sure, and none is an empty slot's."""
    ones: uint64_t = cython.cast(uint64_t, 0x01010101010101)
    difference: uint64_t = tags ^ ones * (hash & 0x7F | 0x80)
    return (difference - ones) & ~difference & ones << 7


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _first_byte(bits: uint64_t) -> uint64_t:
    """The slot of the lowest bit, or else the last slot."""
    return cython.cast(cython.uint, trailing_zeros(bits | cython.cast(uint64_t, 1) << 8 * SLOTS - 1)) >> 3


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _vacancies(group: Words) -> uint64_t:
    return ~load(group + TAGS, RELAXED) & cython.cast(uint64_t, 0x80808080808080)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def passers(state: uint64_t, hash: uint64_t) -> uint64_t:
    """How many keys of this hash's lane lie beyond the group. The eight counts are the state's lower half."""
    return state >> (hash >> 5 & 28) & 15


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_group(group: Words, group_words: cython.size_t) -> cython.void:
    prefetch(group)
    prefetch(group + 8)
    if group_words > 16:
        prefetch(group + 16)
        prefetch(group + group_words - 1)
    compiler_fence(ACQUIRE)  # or GCC takes this for a function with no effect, and drops the calls


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def prefetch_homes(
    generation: cython.pointer[Generation], hashes: Words, order: cython.pointer[uint16_t], count: cython.size_t
) -> cython.void:
    """In a loop this tight, the misses in the address translation overlap too. Spread among other work they do not."""
    i: cython.size_t
    for i in range(count):
        _prefetch_group(_home_group(generation, hashes[order[i]]), generation.form.group_words)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def prefetch_beyond_homes(
    generation: cython.pointer[Generation], hashes: Words, order: cython.pointer[uint16_t], count: cython.size_t
) -> cython.void:
    """Once the home groups of a burst have arrived: whatever else its writes are likely to need."""
    has_heap: cython.bint = generation.form.spills or generation.form.home != IN_SLOT
    wanderers = cython.declare(uint64_t[BURST])
    total: cython.size_t = 0
    i: cython.size_t
    for i in range(count):
        hash: uint64_t = hashes[order[i]]
        group: Words = _home_group(generation, hash)
        matches: uint64_t = _matching_tags(load(group + TAGS, RELAXED), hash)
        wanderers[total] = hash
        total += (matches == 0) & (_vacancies(group) == 0)
        if has_heap and matches:
            prefetch_records(generation, group + FIRST_SLOT + _first_byte(matches) * generation.form.slot_words)
    for i in range(total):
        group = _home_group(generation, wanderers[i])
        for _step in range(3):
            group = next_group(generation, group, wanderers[i])
            _prefetch_group(group, generation.form.group_words)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find(generation: cython.pointer[Generation], key: cython.pointer[Key], place: cython.pointer[Place]) -> Status:
    """DONE or ABSENT; without the stripe's lock also STALE, and DONE holds only while `place.state` does."""
    group: Words = _home_group(generation, key.hash)
    length = cython.declare(cython.size_t)
    prefetch(group + 8)
    _step: uint64_t
    for _step in range(min(generation.stripe_groups, REACH)):
        place.group, place.state = group, load(group + STATE, ACQUIRE)  # acquire: reuse
        matches: uint64_t = _matching_tags(load(group + TAGS, ACQUIRE), key.hash)  # acquire: entry
        while matches:
            place.index = trailing_zeros(matches) >> 3
            place.slot = group + FIRST_SLOT + place.index * generation.form.slot_words
            matches &= matches - 1
            if load(place.slot, RELAXED) != key.first:
                continue
            if generation.form.key_words == 1:
                return DONE
            second: uint64_t = load(place.slot + 1, RELAXED)
            if not key.bytes:
                if second == key.second:
                    return DONE
            elif second >> 56 == SPILLED:
                stored: cython.p_char = record_at(generation, second << 8 >> 8, cython.address(length))
                if not stored:
                    return STALE
                if length == key.length and memcmp(stored, key.bytes, length) == 0:
                    return DONE
        if not passers(place.state, key.hash):
            break
        group = next_group(generation, group, key.hash)
    return ABSENT


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _glance(
    generation: cython.pointer[Generation], block: cython.pointer[Block], count: cython.size_t, words: Words
) -> cython.size_t:
    """Try the first matching tag of each pending key's group. The keys that this does not find stay pending.

    No branch depends on the data, so the processor never throws away the loads that it has started.
    """
    slot_words: cython.size_t = generation.form.slot_words
    group_words: cython.size_t = generation.form.group_words
    is_wide: cython.bint = generation.form.key_words == 2
    left: cython.size_t = 0
    position: cython.size_t
    for position in range(min(count, AHEAD)):
        _prefetch_group(block.groups[block.pending[position]], group_words)
    for position in range(count):
        if position + AHEAD < count:
            _prefetch_group(block.groups[block.pending[position + AHEAD]], group_words)
        i: cython.size_t = block.pending[position]
        group: Words = block.groups[i]
        state: uint64_t = load(group + STATE, ACQUIRE)  # acquire: reuse
        matches: uint64_t = _matching_tags(load(group + TAGS, ACQUIRE), block.hashes[i])  # acquire: entry
        slot: Words = group + FIRST_SLOT + _first_byte(matches) * slot_words
        difference: uint64_t = (load(slot, RELAXED) ^ block.firsts[i]) | (matches == 0)
        words[i] = load(slot + slot_words - 1, ACQUIRE)  # acquire: entry
        block.slots[i], block.states[i] = slot, state
        if is_wide:  # of a spilled key only the mark can be compared here
            spilled: uint64_t = generation.form.spills & (block.seconds[i] >> 56 == SPILLED)
            difference |= (load(slot + 1, RELAXED) ^ block.seconds[i]) >> 56 * spilled
        fence(ACQUIRE)  # acquire: reuse
        difference |= load(group + STATE, RELAXED) ^ state
        block.found[i] = difference == 0
        block.pending[left] = i
        left += difference != 0
    return left


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _aim(
    block: cython.pointer[Block],
    i: cython.size_t,
    first: uint64_t,
    salt: uint64_t,
    groups: Words,
    group_count: uint64_t,
) -> cython.void:
    hash: uint64_t = _mix(salt, first, 0)
    block.firsts[i], block.hashes[i], block.groups[i] = first, hash, groups + _scale(hash, group_count) * 16


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _glance_at_pairs(
    generation: cython.pointer[Generation],
    block: cython.pointer[Block],
    firsts: Words,
    count: cython.size_t,
    words: Words,
) -> cython.size_t:
    """The first `_glance` for the commonest form, one key word and one value word, with the hashing folded in."""
    salt: uint64_t = generation.salt
    groups: Words = generation.groups
    group_count: uint64_t = generation.group_count
    expects_misses: cython.bint = block.expects_misses
    i: cython.size_t
    for i in range(min(count, AHEAD + 16)):
        _aim(block, i, firsts[i], salt, groups, group_count)
    for i in range(min(count, AHEAD)):
        _prefetch_group(block.groups[i], 16)
    for i in range(count):
        if i + AHEAD + 16 < count:  # a stage apart, so that no prefetch waits for its multiplications
            _aim(block, i + AHEAD + 16, firsts[i + AHEAD + 16], salt, groups, group_count)
            _prefetch_group(block.groups[i + AHEAD], 16)
        elif i + AHEAD < count:
            _prefetch_group(block.groups[i + AHEAD], 16)
        group: Words = block.groups[i]
        state: uint64_t = load(group + STATE, ACQUIRE)  # acquire: reuse
        matches: uint64_t = _matching_tags(load(group + TAGS, ACQUIRE), block.hashes[i])  # acquire: entry
        slot: Words = group + FIRST_SLOT + _first_byte(matches) * 2
        difference: uint64_t = (load(slot, RELAXED) ^ block.firsts[i]) | (matches == 0)
        words[i] = load(slot + 1, RELAXED)
        fence(ACQUIRE)  # acquire: reuse
        difference |= load(group + STATE, RELAXED) ^ state
        block.found[i] = difference == 0
        if expects_misses:  # settle the plain ones here, at a small price to the hits
            block.doubtful[i] = (matches | passers(state, block.hashes[i])) != 0
    left: cython.size_t = 0  # listing them is quicker in a pass of its own
    if expects_misses:
        for i in range(count):
            block.pending[left] = i
            left += block.doubtful[i] & ~block.found[i]
    else:
        for i in range(count):
            block.pending[left] = i
            left += block.found[i] ^ 1
    return left


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def probe_block(
    generation: cython.pointer[Generation],
    block: cython.pointer[Block],
    firsts: Words,
    count: cython.size_t,
    words: Words,
) -> cython.size_t:
    """Hash the keys, and move them along their probes in step. Returns how many are left in `block.doubtful`.

    `firsts` is `block.firsts`, or for pairs the caller's own array, which saves a pass.
    """
    i: cython.size_t
    left: cython.size_t
    if generation.form.is_pair:
        left = _glance_at_pairs(generation, block, firsts, count, words)
    else:
        hash_keys(generation, count, block.firsts, block.seconds, block.hashes)
        for i in range(count):
            block.groups[i], block.pending[i] = _home_group(generation, block.hashes[i]), i
        left = _glance(generation, block, count, words)
    doubtful: cython.size_t = 0
    position: cython.size_t
    _step: uint64_t
    for _step in range(min(generation.stripe_groups, REACH)):
        count = 0
        for position in range(left):
            i = block.pending[position]
            matched: cython.bint = _matching_tags(load(block.groups[i] + TAGS, RELAXED), block.hashes[i]) != 0
            block.doubtful[doubtful] = block.pending[count] = i
            doubtful += matched
            count += (not matched) & (passers(load(block.groups[i] + STATE, RELAXED), block.hashes[i]) != 0)
        if not count:
            break
        for position in range(count):
            i = block.pending[position]
            block.groups[i] = next_group(generation, block.groups[i], block.hashes[i])
        left = _glance(generation, block, count, words)
    return doubtful


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bump(group: Words) -> cython.void:
    """Move the version on, so that readers give up whatever they have read from the group so far."""
    store(group + STATE, load(group + STATE, RELAXED) + (cython.cast(uint64_t, 1) << 32), RELEASE)
    fence(RELEASE)  # release: reuse


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _count_passage(
    generation: cython.pointer[Generation], hash: uint64_t, last: Words, change: uint64_t
) -> cython.void:
    """Add `change` to the counts on the way to `last`. A count that has reached 15 is no longer exact, and stays."""
    group: Words = _home_group(generation, hash)
    while group != last:
        state: uint64_t = load(group + STATE, RELAXED)
        if passers(state, hash) != 15:
            state += change << (hash >> 5 & 28)
        store(group + STATE, state + (cython.cast(uint64_t, 1) << 32), RELEASE)
        group = next_group(generation, group, hash)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def claim(generation: cython.pointer[Generation], hash: uint64_t, place: cython.pointer[Place]) -> cython.bint:
    """Make an empty slot ready to be filled, unless none is within reach. To leave it unpublished is harmless."""
    group: Words = _home_group(generation, hash)
    steps: uint64_t = 1
    while not _vacancies(group):
        if steps == min(generation.stripe_groups, REACH):
            return False
        group = next_group(generation, group, hash)
        steps += 1
    if steps > 1:
        _count_passage(generation, hash, group, 1)
    bump(group)
    place.group, place.index = group, _first_byte(_vacancies(group))
    place.slot = group + FIRST_SLOT + place.index * generation.form.slot_words
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def publish(hash: uint64_t, place: cython.pointer[Place]) -> cython.void:
    tag: uint64_t = (hash & 0x7F | 0x80) << 8 * place.index
    store(place.group + TAGS, load(place.group + TAGS, RELAXED) | tag, RELEASE)  # release: entry


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def vacate(generation: cython.pointer[Generation], hash: uint64_t, place: cython.pointer[Place]) -> cython.void:
    """Remove the entry. Its records may be freed afterwards."""
    tag: uint64_t = cython.cast(uint64_t, 0xFF) << 8 * place.index
    store(place.group + TAGS, load(place.group + TAGS, RELAXED) & ~tag, RELEASE)
    bump(place.group)
    _count_passage(generation, hash, place.group, cython.cast(uint64_t, -1))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def change_at_home(
    generation: cython.pointer[Generation],
    values: cython.pointer[Items],
    progress: cython.pointer[Progress],
    stop: cython.size_t,
    stripe: cython.size_t,
    count: Words,
) -> cython.void:
    """A short cut for pairs of words: put or add, for as long as each key's home group settles the matter.

    Stops at `stop`, at the end of the stripe, which is locked and has `count` entries, or at a key that needs more.
    """
    source: cython.p_char = values.data + progress.start * values.stride
    position: cython.size_t = progress.position
    place = cython.declare(Place)
    while position < stop:
        i: cython.size_t = progress.order[position]
        hash: uint64_t = progress.hashes[i]
        if hash >> 32 >> generation.stripe_shift != stripe:
            break
        value: int64_t = cython.cast(Words, source + i * values.stride)[0]
        group: Words = generation.groups + _scale(hash, generation.group_count) * 16
        matches: uint64_t = _matching_tags(load(group + TAGS, RELAXED), hash)
        if matches:
            slot: Words = group + FIRST_SLOT + _first_byte(matches) * 2
            if slot[0] != progress.firsts[i]:
                break
            if progress.operation == ADD and add_overflows(value, cython.cast(int64_t, slot[1]), cython.address(value)):
                break
            store(slot + 1, value, RELEASE)  # release: entry
        else:
            if passers(load(group + STATE, RELAXED), hash) or not _vacancies(group):
                break
            if count[0] >= generation.stripes[stripe].quota:
                break
            place.group, place.index = group, _first_byte(_vacancies(group))
            bump(group)
            store(group + FIRST_SLOT + place.index * 2, progress.firsts[i], RELAXED)
            store(group + FIRST_SLOT + place.index * 2 + 1, value, RELAXED)
            set_tally(generation, stripe, cython.address(place), count[0])
            publish(hash, cython.address(place))
            count[0] += 1
        position += 1
    progress.position = position
