"""Notes the state that the user's code can reach, and puts it back after that code has run.

Copying the model would double its memory and fail on locks, hooks and compiled code. So
everything is noted in place instead, and only what changed is restored.
"""

import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from overfit_lightning.engine.isolation import kinds, restorers
from overfit_lightning.engine.isolation.fence import NotIsolatedError
from overfit_lightning.engine.isolation.kinds import Kind, kind_of
from overfit_lightning.engine.isolation.stand_ins import Muted, Tripwire
from overfit_lightning.engine.weights.samples import is_dense

MAX_OBJECTS = 1_000_000
MAX_BULK_OBJECTS, MAX_BULK_BYTES = 200_000, 2**30
_BULK_LENGTH, _BULK_ENTRIES = 1000, 5000
# Arrays among a script's variables, or in a dataset, are mostly the data.
_BULK_BYTES, _BULK_BYTES_OF_DATA = 2**22, 2**14
# Hooks are code, and a loader's worker pool runs on its own threads.
_NOT_FOLLOWED = frozenset({"_iterator", *(name for name in vars(nn.Module()) if "hook" in name)})


class Snapshot:
    """The state reachable from some objects, and the means to restore it in place.

    Bulk is what would be slow to note every time: parameters, datasets, optimisers, long
    collections and large arrays. It is noted in full until a snapshot has found it unchanged.

    Args:
        roots: Where to start. The variables of the user's modules are added to them.
        earlier: The snapshot before this one, around the same code.
        changing: Bulk that is known to change.
        is_data: The roots are loaders or samplers, which are only read. So their samples are
            skipped, their files stay usable, and no variables are added.
        is_shallow: No bulk is noted in full but ``changing``.
    """

    def __init__(
        self,
        roots: list[Any],
        *,
        earlier: "Snapshot | None" = None,
        changing: Iterable[Any] = (),
        is_data: bool = False,
        is_shallow: bool = False,
    ) -> None:
        self.metrics: list[Metric] = []
        self._is_data, self._is_shallow = is_data, is_shallow
        self._tables: list[tuple[Mapping[Any, Any], dict[Any, Any]]] = []
        self._cells: list[tuple[Callable[[], Any], Any]] = []
        self._was_idle: set[int] = set(earlier._idle) if earlier else set()
        self._busy: set[int] = {*map(id, changing), *(earlier._busy if earlier else ())}
        self._idle: dict[int, Any] = {}
        # Each with the id of the bulk that it lies in, if any.
        self._restorers: list[tuple[restorers.Restorer, int | None]] = []
        self._stand_ins: list[tuple[Callable[[Any], None], Any]] = []
        self._seen: dict[int, Any] = {}
        self._todo: list[Any] = []
        self._bulk: list[Any] = []
        self._bulk_bytes = 0
        self._within: int | None = None
        self._follows_code = not is_data
        # The user's project may be installed, so its classes count wherever they lie.
        defining = (kinds.globals_of(cls) for root in roots for cls in type(root).__mro__)
        self._namespaces = {id(x): x for x in defining if x is not None}
        self._walk(roots, is_data)
        if not is_data:
            self._walk_variables()
            self._walk_bulk()
            self._walk_other_modules()
        self._seen, self._bulk, self._namespaces = {}, [], {}

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Run code, with stand-ins for what cannot be restored. This may be used many times."""
        modules = set(kinds.users_modules())
        try:
            for assign, stand_in in self._stand_ins:
                assign(stand_in)
            yield
        finally:
            # A module that was first imported here has lost what its import did.
            for name in set(kinds.users_modules()) - modules if not self._is_data else ():
                parent, _, child = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
                sys.modules.pop(name, None)
            self._restore()

    def changes(self) -> dict[Any, Any]:
        """The variables, attributes and entries that hold another object now, by place."""
        changed = {
            (id(table), key): value
            for table, saved in self._tables
            for key, value in table.items()
            if saved.get(key, saved) is not value
        }
        return changed | {get: get() for get, saved in self._cells if get() is not saved}

    def forget(self) -> None:
        """Free the copies, and keep what a later snapshot can learn from this one."""
        self._restorers, self._stand_ins, self.metrics = [], [], []
        self._tables, self._cells = [], []

    def _restore(self) -> None:
        failure = None
        for restore, bulk in self._restorers:
            try:
                if restore() and bulk is not None:
                    self._idle.pop(bulk, None)
                    self._busy.add(bulk)
            except NotIsolatedError as error:
                failure = error
        if failure:
            raise failure

    def _walk(self, roots: Iterable[Any], among_data: bool) -> None:
        self._todo, seen = list(roots), self._seen
        limit = MAX_OBJECTS if self._within is None else len(seen) + MAX_BULK_OBJECTS
        while self._todo:
            item = self._todo.pop()
            if (key := id(item)) in seen:
                continue
            seen[key] = item
            if len(seen) > limit:
                if self._within is None:
                    raise NotIsolatedError(f"it holds more than {MAX_OBJECTS:,} objects")
                return
            if issubclass(type(item), nn.Parameter):
                self._add(restorers.for_trainability(item))
            if self._within is None and self._is_bulk(item, among_data):
                self._bulk.append(item)
            else:
                self._note(item)

    def _walk_variables(self, is_deep: bool = True) -> None:
        while waiting := [x for key, x in self._namespaces.items() if key not in self._seen]:
            for namespace in waiting:
                self._seen[id(namespace)] = namespace
                self._note_variables(namespace)
            if is_deep:
                self._walk(self._todo, among_data=True)
            else:
                self._bulk += {id(x): x for x in self._todo if id(x) not in self._seen}.values()

    def _walk_bulk(self) -> None:
        for item in self._bulk:
            self._within = key = id(item)
            if key not in self._busy:
                self._idle[key] = item
            if (self._is_shallow or key in self._was_idle) and key not in self._busy:
                self._note_surface(item)
            else:
                self._todo = []
                self._note(item)
                self._walk(self._todo, among_data=True)

    def _walk_other_modules(self) -> None:
        """Only an import inside a function leads here, so bulk and code get no closer look.

        Nor does anything else, once a snapshot has found all of it unchanged.
        """
        modules = filter(None, map(sys.modules.get, kinds.users_modules()))
        self._namespaces |= {id(vars(module)): vars(module) for module in modules}
        self._bulk, self._within, self._follows_code = [], None, False
        first, key = len(self._restorers), id(sys.modules)
        is_idle = key in self._was_idle and key not in self._busy
        self._walk_variables(is_deep=not is_idle)
        for item in self._bulk:
            self._note_surface(item)
        self._restorers[first:] = [(restore, key) for restore, _ in self._restorers[first:]]
        self._idle[key] = sys.modules

    def _is_bulk(self, item: Any, among_data: bool) -> bool:
        cls: Any = type(item)
        if issubclass(cls, (dict, list, tuple, set, deque)):
            return len(item) > _BULK_LENGTH or (among_data and _holds_many(item))
        if kind_of(cls) is Kind.BULK:
            return not self._is_data
        if issubclass(cls, nn.Module):
            return among_data and not self._is_data and not issubclass(cls, Metric)
        if issubclass(cls, (Tensor, np.ndarray)) or restorers.is_table(item):
            limit = _BULK_BYTES_OF_DATA if among_data else _BULK_BYTES
            return issubclass(cls, nn.Parameter) or _bytes_in(item) > limit
        return False

    def _note_surface(self, item: Any) -> None:
        """What costs little to guard, in bulk that the code has so far left alone."""
        if isinstance(item, Tensor):
            self._add(restorers.for_uncopied_tensor(item))
        elif isinstance(item, list | deque | set):
            self._add(restorers.for_collection(item, list(item)))
        elif not restorers.is_table(item):
            own = item if isinstance(item, dict) else getattr(item, "__dict__", {})
            self._add(restorers.for_dict(own, dict(own)))

    def _note(self, item: Any) -> None:
        cls: type = type(item)
        if cls is dict:
            self._note_dict(item)
        elif kind_of(cls) is Kind.CODE:
            self._note_code(item)
        elif issubclass(cls, Tensor):
            fits = self._has_room_for(item)
            self._add((restorers.for_tensor if fits else restorers.for_uncopied_tensor)(item))
        elif issubclass(cls, np.ndarray):
            if item.flags.writeable and self._has_room_for(item):
                self._add(restorers.for_array(item))
        elif restorers.is_table(item):
            if self._has_room_for(item):
                self._add(restorers.for_table(item))
        elif restorer := restorers.for_generator(item):
            self._add(restorer)
        else:
            self._note_contents(item)
            self._note_attributes(item)

    def _note_contents(self, item: Any) -> None:
        if isinstance(item, dict):
            self._note_dict(item)
        elif isinstance(item, list | deque | set | tuple):
            if not isinstance(item, tuple):
                self._add(restorers.for_collection(item, list(item)))
            # A record of losses may be long, and holds only numbers.
            if any(kind_of(cls) is not Kind.INERT for cls in set(map(type, item))):
                self._follow(enumerate(item), getattr(item, "__setitem__", None))

    def _note_attributes(self, item: Any) -> None:
        cls: type = type(item)
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            self._seen[id(attributes)] = attributes
            self._note_dict(attributes, skip=_NOT_FOLLOWED)
        if isinstance(item, Metric) and self._within is None:
            self.metrics.append(item)
        if isinstance(item, partial):
            self._follow(enumerate((item.func, item.args, item.keywords)), None)
        for slot in _slots(cls):
            self._note_slot(partial(slot.__get__, item), partial(slot.__set__, item))
        self._follow([(None, cls)], None)

    def _note_dict(self, item: dict[Any, Any], skip: frozenset[str] = frozenset()) -> None:
        saved = dict(item)
        self._add(restorers.for_dict(item, saved))
        self._tables.append((item, saved))
        pairs = ((key, x) for key, x in saved.items() if key not in skip) if skip else saved.items()
        self._follow(pairs, item.__setitem__)

    def _note_slot(self, get: Callable[[], Any], assign: Callable[[Any], None]) -> None:
        with suppress(AttributeError, ValueError):  # it is empty
            self._add(restorers.for_slot(get, assign))
            self._cells.append((get, get()))
            self._follow([(None, get())], lambda _, value: assign(value))

    def _note_code(self, code: Any) -> None:
        if isinstance(code, types.FunctionType):
            if self._is_users(code.__globals__):
                self._namespaces[id(code.__globals__)] = code.__globals__
                self._note_function(code)
            elif wrapped := vars(code).get("__wrapped__"):
                self._todo.append(wrapped)
        elif isinstance(code, type):
            if (namespace := kinds.globals_of(code)) is not None and self._is_users(namespace):
                self._namespaces[id(namespace)] = namespace
                self._note_variables(code)
                self._todo += code.__bases__
        elif isinstance(code, types.ModuleType):
            if type(code) is types.ModuleType and kinds.is_users(vars(code)):
                self._namespaces[id(vars(code))] = vars(code)
        else:
            held = (getattr(code, name, None) for name in ("__self__", "__func__"))
            self._follow(enumerate(held), None)

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        return id(namespace) in self._namespaces or kinds.is_users(namespace)

    def _note_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                contents = (cell, "cell_contents")
                self._note_slot(partial(getattr, *contents), partial(setattr, *contents))
        held = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._todo += filter(None, held)

    def _note_variables(self, owner: dict[str, Any] | type) -> None:
        table = vars(owner) if isinstance(owner, type) else owner
        self._tables.append((table, saved := dict(table)))
        self._add(restorers.for_variables(owner, saved))
        assign = partial(setattr, owner) if isinstance(owner, type) else owner.__setitem__
        self._follow(((key, x) for key, x in saved.items() if key[:2] != "__"), assign)

    def _follow(
        self, children: Iterable[tuple[Any, Any]], assign: Callable[[Any, Any], None] | None
    ) -> None:
        for key, child in children:
            kind = kind_of(type(child))  # type: ignore[arg-type]
            if kind is Kind.INERT:
                continue
            if kind is Kind.CODE:
                if not self._follows_code or self._within is not None or self._holds_nothing(child):
                    continue
                kind = kinds.kind_of_code(child)
            if kind not in (Kind.LOGGER, Kind.IRREVERSIBLE):
                self._todo.append(child)
            elif assign is not None and not self._is_data and self._within is None:
                stand_in = (Muted if kind is Kind.LOGGER else Tripwire)(child)
                self._stand_ins.append((partial(assign, key), stand_in))

    def _holds_nothing(self, code: Any) -> bool:
        """Most of the user's functions, which are most of what there is to walk."""
        return (
            type(code) is types.FunctionType
            and id(code.__globals__) in self._namespaces
            and not (code.__closure__ or code.__defaults__ or code.__kwdefaults__ or vars(code))
        )

    def _add(self, restorer: restorers.Restorer) -> None:
        self._restorers.append((restorer, self._within))

    def _has_room_for(self, values: Any) -> bool:
        if self._within is None or id(values) in self._busy:
            return True
        if fits := self._bulk_bytes + _bytes_in(values) <= MAX_BULK_BYTES:
            self._bulk_bytes += _bytes_in(values)
        return fits


def _holds_many(container: Any) -> bool:
    """A script's results are often many small records, in containers of which none is long."""
    todo, entries = [container], 0
    while todo and entries <= _BULK_ENTRIES:
        if type(item := todo.pop()) in (dict, list, tuple):
            entries += len(item)
            todo += islice(item.values() if type(item) is dict else item, _BULK_ENTRIES)
    return entries > _BULK_ENTRIES


def _bytes_in(values: Any) -> int:
    if isinstance(values, Tensor):
        return values.numel() * values.element_size() if is_dense(values) else 0
    return values.nbytes if isinstance(values, np.ndarray) else 8 * values.size


@lru_cache(maxsize=4096)
def _slots(cls: type) -> list[Any]:
    owners = (owner for owner in cls.__mro__ if "__slots__" in vars(owner))
    members = (member for owner in owners for member in vars(owner).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]
