"""The base of every resource: naming, lifetime and pickling, the same for all kinds."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, ClassVar, Self

from shmrt.errors import InvalidArgumentError, ReadOnlyError, ResourceExistsError, ResourceMismatchError
from shmrt.memory import files, header, names
from shmrt.memory.names import Naming
from shmrt.memory.segment import Reference, Segment, StillBuilding, as_stored, polls

MAX_SIZE = 1 << 46

_handles: "weakref.WeakValueDictionary[int, Resource]" = weakref.WeakValueDictionary()
_pinned: "dict[int, Resource]" = {}  # pickled handles, whose receivers may not have attached yet
_building: set[tuple[str, int]] = set()  # root and thread
_awaits_status = False  # the exit hook has run, and has left the verdict to the exit status


class Resource:
    """A handle of something in shared memory. It works from many threads, across a fork, and through pickle.

    A subclass sets `kind`, calls `_open` from its constructor, and fills in the hooks at the end of this class.
    """

    kind: ClassVar[str]

    _segment: Segment
    _spec: dict[str, Any]
    _readonly = False
    _is_open = False

    def _open(
        self,
        naming: Naming,
        spec: dict[str, Any],
        *,
        size: int,
        build: Callable[[], None] | None = None,
        stated: Iterable[str] | None = None,
        readonly: bool = False,
        memfd: bool = False,
    ) -> None:
        """Create the resource with a zeroed body of `size` bytes, or attach to the one that has its name.

        `spec` holds the settings; an existing resource must agree on those in `stated` (all, by default), and its own
        become `self._spec`. `build` runs only in the creator, after `_format` and `_bind`, while racing creators wait.
        If it raises or the process dies, nothing remains. `memfd` puts a private resource outside /dev/shm.
        """
        shared_name = naming.resolve()
        if memfd and shared_name is not None:
            raise InvalidArgumentError("a resource in a memfd cannot have a shared name. Pass its handle instead.")
        if size > MAX_SIZE:
            raise InvalidArgumentError(f"this {self.kind} would take {size:,} bytes; the limit is {MAX_SIZE:,}.")
        temporary = bool(naming.temporary) or shared_name is None
        described = header.Header(self.kind, naming.container, shared_name, names.new_instance(), temporary, size, spec)
        if shared_name is None or naming.if_exists == "replace":
            self._create(described, build, memfd=memfd, replace=shared_name is not None)
        else:
            root = names.named_root(shared_name, naming.container)
            if (root, threading.get_ident()) in _building:
                raise InvalidArgumentError(f"{described.label} cannot be opened by the function that is building it.")
            for _ in polls():
                try:
                    segment = Segment.open(root, described.label)
                except StillBuilding:
                    continue
                if segment:
                    self._accept(segment, described, naming.if_exists, spec if stated is None else stated, readonly)
                if segment or self._create(described, build):
                    break
        self._readonly = bool(readonly)

    def _create(
        self, described: header.Header, build: Callable[[], None] | None, *, memfd: bool = False, replace: bool = False
    ) -> bool:
        """False if another creator took the name first."""
        sweep(skip_own=True)
        segment = Segment.create(described, memfd=memfd)
        builder = (segment.root or "", threading.get_ident())
        try:
            if not replace and not segment.take_name():
                return False
            self._segment, self._spec = segment, segment.header.spec
            self._format()
            self._adopt(segment)
            if not replace:
                _building.add(builder)
            if build:
                build()
            segment.mark_ready()
            if replace:
                segment.displace()
        except BaseException:
            segment.give_up()
            self.close()
            segment.release()
            raise
        finally:
            _building.discard(builder)
        return True

    def _accept(
        self, segment: Segment, wanted: header.Header, if_exists: str, stated: Iterable[str], readonly: bool
    ) -> None:
        """Attach to an existing resource, if it is what the caller asked for."""
        found, spec = segment.header, as_stored(wanted.spec)
        remedy = 'Use another name, or if_exists="replace" to discard it.'
        try:
            if if_exists == "error":
                raise ResourceExistsError(f"{found.label} exists already. {remedy}")
            if found.kind != wanted.kind:
                raise ResourceMismatchError(f"{found.label} exists, but you asked for a {wanted.kind}. {remedy}")
            for setting in stated:
                if header.pack(found.spec[setting]) != header.pack(spec[setting]):  # packed, so that NaN equals NaN
                    raise ResourceMismatchError(
                        f"{found.label} has {setting}={found.spec[setting]!r}, but you asked for "
                        f"{setting}={spec[setting]!r}. {remedy}"
                    )
        except BaseException:
            segment.release()
            raise
        self._readonly = bool(readonly)
        self._adopt(segment)

    @classmethod
    def _from_segment(cls, segment: Segment, readonly: bool) -> Self:
        handle = cls.__new__(cls)
        handle._readonly = bool(readonly)
        handle._adopt(segment)
        return handle

    def _adopt(self, segment: Segment) -> None:
        _exit_watcher()
        self._segment, self._spec = segment, segment.header.spec
        try:
            self._bind()
        except BaseException:
            segment.release()
            raise
        self._is_open = True
        _handles[id(self)] = self
        if _awaits_status:
            self._depart(failed=None)

    @property
    def shared_name(self) -> str | None:
        """The name that other processes attach by, or None for a private resource."""
        return self._segment.header.shared_name

    @property
    def container(self) -> str:
        return self._segment.header.container

    @property
    def segment_name(self) -> str | None:
        """The POSIX name of the root segment, as `multiprocessing.shared_memory.SharedMemory` takes it."""
        return self._segment.root

    @property
    def readonly(self) -> bool:
        return self._readonly

    @property
    def closed(self) -> bool:
        return not self._is_open

    def stats(self) -> dict[str, Any]:
        """A snapshot of the resource's identity, size, attached processes, and counters of its own kind."""
        self._check()
        return self._stats() | self._segment.usage()

    def close(self) -> None:
        """Let go of the resource. A named one stays for others; a temporary one goes with its last holder.

        Arrays that came from it stay valid. Closing twice is harmless.
        """
        self._close(failed=False)

    def unlink(self) -> None:
        """Remove the resource for every process, and close this handle. Other handles raise `ResourceGoneError`."""
        if self._readonly:
            self._check_writable()
        self._segment.remove()
        self.close()

    def _close(self, *, failed: bool | None) -> None:
        if self.__dict__.pop("_is_open", False):  # one step, so that of racing threads only one goes on
            _handles.pop(id(self), None)
            try:
                self._depart(failed=failed)
            finally:
                self._segment.close()
                self._unbind()
                _pinned.pop(id(self), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._close(failed=error is not None and _exit_watcher().is_failure(error))

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._is_open and not _is_finalizing():  # by then the exit hook has let go, and modules may be torn down
            self._close(failed=_exit_watcher().dropped_in_error(sys._getframe().f_back))

    def __reduce__(self) -> tuple[Any, ...]:
        self._check()
        if self._segment.header.temporary:
            _pinned[id(self)] = self
        return _unpickle, (type(self), tuple(self._segment.reference()), self._readonly)

    def __repr__(self) -> str:
        label = self._segment.header.label.removeprefix("the ") if hasattr(self, "_segment") else self.kind
        return f"<{'closed ' if self.closed else ''}{label}>"

    def _check(self) -> None:
        """Raise unless the handle is open and its resource still exists."""
        self._segment.check()

    def _check_writable(self) -> None:
        if self._readonly:
            raise ReadOnlyError(f"{self._segment.header.label} is open with readonly=True. Attach without it to write.")

    def _format(self) -> None:
        """Hook: lay out the zeroed body. Runs only in the creator, before `_bind`."""

    def _bind(self) -> None:
        """Hook: set up this process's state from `self._spec` and `self._segment`. `__init__` may not have run."""

    def _depart(self, *, failed: bool | None) -> None:
        """Hook: the handle is closing or its process is ending, in an error if `failed`. None: the exit status says."""

    def _unbind(self) -> None:
        """Hook: drop the references to the attachment and to mappings. Calls still running hold their own."""

    def _stats(self) -> dict[str, Any]:
        """Hook: the counters of this kind."""
        return {}


def _unpickle(cls: type[Resource], reference: tuple[str, str, str], readonly: bool) -> Resource:
    return cls._from_segment(Segment.follow(Reference(*reference)), readonly)


def sweep(*, skip_own: bool = False) -> dict[str, int]:
    """Collect this user's abandoned segments. What this process holds is alive, so there is no need to look at it."""
    own = frozenset(handle.segment_name or "" for handle in (_open_handles() if skip_own else ()))
    return files.sweep(names.user_prefix(), skip=own)


@cache
def _exit_watcher() -> Any:
    """The module that from now on watches for this process's end. It is slow to import."""
    import shmrt.memory.exit

    shmrt.memory.exit.on_exit(_let_go_of_everything, _fail_everywhere)
    return shmrt.memory.exit


def _open_handles() -> list[Resource]:
    return [handle for reference in _handles.valuerefs() if (handle := reference()) is not None]


def _fail_everywhere() -> None:
    for handle in _open_handles():
        handle._depart(failed=True)


def _let_go_of_everything(failed: bool | None) -> None:
    """The handles stay usable, for the sake of threads and exit handlers that run later."""
    global _awaits_status
    _awaits_status = failed is None
    for handle in _open_handles():
        handle._depart(failed=failed)
        handle._segment.release()
    sweep()  # children that were terminated on the way out may have been the last holders of something
