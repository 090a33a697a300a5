# cython: language_level=3
"""A shelf keeps nodes in key order, equal keys in order of arrival. All calls run inside an arena transaction.

It is a treap linked through the nodes themselves, so it never allocates. A node's priority is a hash of its offset,
which keeps the depth logarithmic whatever the keys. With both ends at hand, a queue's appends and removals touch a
constant number of nodes on average, and so few cache lines pass between producer and consumer.
"""

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.shmrt.memory.arena import Arena
from cython.cimports.shmrt.staging.layout import Node, Shelf


@cython.cfunc
@cython.exceptval(check=False)
def at_least(arena: Arena, shelf: cython.pointer[Shelf], key: int64_t) -> uint64_t:
    """The first node whose key is `key` or more, or 0."""
    if not shelf.root or key > _node(arena, shelf.last).key:
        return 0
    if key <= _node(arena, shelf.first).key:
        return shelf.first
    found: uint64_t = 0
    offset: uint64_t = shelf.root
    while offset:
        node: cython.pointer[Node] = _node(arena, offset)
        if node.key >= key:
            found, offset = offset, node.left
        else:
            offset = node.right
    return found


@cython.cfunc
@cython.exceptval(check=False)
def following(arena: Arena, offset: uint64_t) -> uint64_t:
    """The next node in order, or 0."""
    return _neighbour(arena, offset, True)


@cython.cfunc
@cython.exceptval(check=False)
def insert(arena: Arena, shelf: cython.pointer[Shelf], offset: uint64_t) -> cython.void:
    node: cython.pointer[Node] = _node(arena, offset)
    is_last: cython.bint = not shelf.root or node.key >= _node(arena, shelf.last).key
    parent: uint64_t = shelf.last if is_last else 0
    link: cython.pointer[uint64_t] = _child(arena, parent, True) if parent else cython.address(shelf.root)
    while link[0]:
        parent = link[0]
        link = _child(arena, parent, node.key >= _node(arena, parent).key)
    if is_last:
        arena.write(cython.address(shelf.last), offset)
    if not shelf.first or (not is_last and node.key < _node(arena, shelf.first).key):
        arena.write(cython.address(shelf.first), offset)
    arena.write(cython.address(node.left), 0)
    arena.write(cython.address(node.right), 0)
    _attach(arena, link, parent, offset)
    arena.write(cython.address(shelf.count), shelf.count + 1)
    while node.parent and _priority(offset) > _priority(node.parent):
        _lift(arena, shelf, offset)


@cython.cfunc
@cython.exceptval(check=False)
def remove(arena: Arena, shelf: cython.pointer[Shelf], offset: uint64_t) -> cython.void:
    node: cython.pointer[Node] = _node(arena, offset)
    if shelf.first == offset:
        arena.write(cython.address(shelf.first), _neighbour(arena, offset, True))
    if shelf.last == offset:
        arena.write(cython.address(shelf.last), _neighbour(arena, offset, False))
    while node.left and node.right:
        _lift(arena, shelf, node.left if _priority(node.left) > _priority(node.right) else node.right)
    _attach(arena, _link_to(arena, shelf, offset), node.parent, node.left or node.right)
    arena.write(cython.address(shelf.count), shelf.count - 1)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _node(arena: Arena, offset: uint64_t) -> cython.pointer[Node]:
    return cython.cast(cython.pointer[Node], arena.base + offset)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _child(arena: Arena, offset: uint64_t, right: cython.bint) -> cython.pointer[uint64_t]:
    return cython.address(_node(arena, offset).right) if right else cython.address(_node(arena, offset).left)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _priority(offset: uint64_t) -> uint64_t:
    odd: uint64_t = 0x9E3779B97F4A7C15
    mixed: uint64_t = offset * odd
    mixed = (mixed ^ mixed >> 32) * odd
    return (mixed ^ mixed >> 29) * odd


@cython.cfunc
@cython.exceptval(check=False)
def _neighbour(arena: Arena, offset: uint64_t, right: cython.bint) -> uint64_t:
    below: uint64_t = _child(arena, offset, right)[0]
    if below:
        while _child(arena, below, not right)[0]:
            below = _child(arena, below, not right)[0]
        return below
    parent: uint64_t = _node(arena, offset).parent
    while parent and _child(arena, parent, right)[0] == offset:
        offset, parent = parent, _node(arena, parent).parent
    return parent


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _link_to(arena: Arena, shelf: cython.pointer[Shelf], offset: uint64_t) -> cython.pointer[uint64_t]:
    parent: uint64_t = _node(arena, offset).parent
    return _child(arena, parent, _node(arena, parent).right == offset) if parent else cython.address(shelf.root)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _attach(arena: Arena, link: cython.pointer[uint64_t], parent: uint64_t, child: uint64_t) -> cython.void:
    arena.write(link, child)
    if child:
        arena.write(cython.address(_node(arena, child).parent), parent)


@cython.cfunc
@cython.exceptval(check=False)
def _lift(arena: Arena, shelf: cython.pointer[Shelf], offset: uint64_t) -> cython.void:
    """Rotate a node above its parent."""
    parent: uint64_t = _node(arena, offset).parent
    right: cython.bint = _node(arena, parent).right == offset
    _attach(arena, _link_to(arena, shelf, parent), _node(arena, parent).parent, offset)
    _attach(arena, _child(arena, parent, right), parent, _child(arena, offset, not right)[0])
    _attach(arena, _child(arena, offset, not right), offset, parent)
