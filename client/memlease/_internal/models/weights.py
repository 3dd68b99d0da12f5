"""Unmapping a shared model's weights while it is idle, and mapping them again at its next use.

The weights keep their addresses throughout. The daemon asks for them as it does for any view, and
they are unmapped only if nothing but the model's own tensors could touch them.
"""

import collections
import contextlib
import functools
import gc
import secrets
import sys
import threading
import time
import traceback
import weakref
from typing import Any

import torch

from memlease._internal import native, streams
from memlease._internal.buffers import arrays, writing
from memlease._internal.buffers.views import Access, View, take_reference
from memlease._internal.connector import Connector
from memlease._internal.heap.block import Block
from memlease._internal.lease import inheritance
from memlease._internal.lease.jobs import RetryLater
from memlease._internal.models import guards
from memlease._internal.models.tensors import find_tensors
from memlease_common import fork
from memlease_common.deadline import within
from memlease_common.drivers.cuda import LEGACY_STREAM
from memlease_common.drivers.pages import window
from memlease_common.errors import Error, InUseError, InvalidArgumentError, quote
from memlease_common.registry import Registry
from memlease_common.tasks import run_off_main_thread
from memlease_common.v1 import memory_pb2 as pb

_WAKE_SECONDS = 60.0  # How long a call waits for room.
_PAUSE_SECONDS = 0.02  # A shorter pause, as between two tokens, does not make a model idle,
_TURN_SECONDS = 2.0  # until the daemon has waited this long.
_REPORT_SECONDS = 0.1  # Calls to one model are reported no more often than this.
_SEARCH_SECONDS = 5.0  # Between two searches for what else refers to a model's tensors.
_MAX_COPIED_BUFFER = 1 << 20
_CHUNK = 256 << 10  # Changes to weights on the host are kept in pieces of this size.

_parts: "weakref.WeakKeyDictionary[Any, list[Weights]]" = weakref.WeakKeyDictionary()
_all: "Registry[Weights]" = Registry()
_last_report = [(0, 0.0)]  # The id of the weights, and the time.


def manage(
    model: Any, connector: Connector, name: str, *, swappable: bool, copy_on_write: bool
) -> None:
    tensors = [container[key] for _, container, key in find_tensors(model)]
    blocks = {id(block): block for block in map(_block_of, tensors) if block is not None}
    # A small value moves with its slab.
    own = [b for b in blocks.values() if isinstance(b._owner, View) and not b._owner.is_reusable]
    parts = [
        Weights(model, b, connector, name, swappable) for b in own if b._owner.mapping.addresses
    ]
    _parts[model] = parts
    for part in parts if copy_on_write else ():
        part.protect(model)
    for module in (model, *model.children()) if swappable and parts else ():
        _hide_hooks_from_torchscript()
        module.register_forward_pre_hook(_Hook(parts, begins=True), prepend=True)
        module.register_forward_hook(_Hook(parts, begins=False), always_call=True)
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            hooks.__reduce_ex__ = functools.partial(_reduce_other_hooks, weakref.ref(hooks))


def parts_of(model: Any) -> "list[Weights]":
    if not isinstance(model, torch.nn.Module) or model not in _parts:
        raise InvalidArgumentError(
            f"this {type(model).__name__} did not come from shared_model: pass the very model that "
            "it returned, or use memlease.torch.adopt for any other"
        )
    return _parts[model]


class _Hook:
    """Keeps the weights mapped during a call. A copy of it has no weights."""

    def __init__(self, parts: "list[Weights]", begins: bool) -> None:
        self._parts, self._begins = parts, begins

    def __call__(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name != "_call_impl":
            frame = frame.f_back
        for part in self._parts:
            part.calls.add(id(frame)) if self._begins else part.end_call(id(frame))
        for part in self._parts if self._begins else ():
            part.wake()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ([], self._begins)


def _reduce_other_hooks(hooks: Any, _protocol: int) -> tuple[Any, ...]:
    """Leave the hooks out of a module's pickle, which then loads without memlease."""
    others = [item for item in hooks().items() if not isinstance(item[1], _Hook)]
    return collections.OrderedDict, (), None, None, iter(others)


@functools.cache
def _hide_hooks_from_torchscript() -> None:
    """TorchScript cannot compile the hooks, and needs none, since it keeps the weights in place."""
    from torch.jit import _recursive

    inspect_module = _recursive.infer_concrete_type_builder

    def without_hooks(module: Any, *arguments: Any, **keywords: Any) -> Any:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            guards.wake(tensor)
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
                del hooks[key]
        return inspect_module(module, *arguments, **keywords)

    _recursive.infer_concrete_type_builder = without_hooks


class Weights:
    """The part of a shared model that is on one device. It keeps no tensor alive."""

    is_room_short = False  # Whether the daemon has ever asked this process for a model.

    def __init__(
        self, model: Any, block: Block, connector: Connector, name: str, swappable: bool
    ) -> None:
        self.calls: set[int] = set()  # The ids of the frames of the calls that are under way.
        # The program may keep only a part of the model.
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._view = weakref.ref(block._owner)
        self._connector, self._name, self._swappable = connector, name, swappable
        self._range = range(block._address, block._address + block.size)
        self._lock = threading.RLock()
        self._is_mapped = self._is_awake = True
        self._used_at = self._searched_at = -_SEARCH_SECONDS
        self._asked_at: float | None = None
        self._armed: list[weakref.ref[Any]] = []
        self._changes: list[tuple[int, bytes]] = []  # What it has written to, while it is unmapped.
        _all[id(self)] = self
        view: View = block._owner
        reference = take_reference(view.session, view.buffer_id)
        view.session.handles[id(reference)] = reference  # It is kept for a forked child too.
        view.companion = self, reference
        self._listen(view)

    def has(self, tensor: Any) -> bool:
        """Return whether the tensor is in this shared memory."""
        view = self._view()
        return bool(view and not view.access.writes) and _address_of(tensor) in self._range

    def _tensors(self) -> list[Any]:
        """Return the model's tensors in this memory, once for each place that has them."""
        alive = [module for reference in self._modules if (module := reference()) is not None]
        inner = {id(child) for module in alive for child in module.children()}
        found = (each for root in alive if id(root) not in inner for each in find_tensors(root))
        places = {(id(place), key): place[key] for _, place, key in found}
        plain = torch.Tensor, torch.nn.Parameter, guards.Shared
        return [each for each in places.values() if type(each) in plain and self.has(each)]

    # Waking

    def wake(self, timeout: float = _WAKE_SECONDS) -> None:
        if not self._is_awake:
            within(timeout, lambda: run_off_main_thread(lambda: self._wake(timeout)))

    def _wake(self, timeout: float) -> None:
        with self._lock:
            if (view := self._view()) and not self._is_mapped:
                view.remap(self._connector.session(), view.buffer_id, Access.PRIVATE, timeout)
                while self._changes:
                    address, data = self._changes.pop()
                    window(address, len(data))[:] = data
                self._is_mapped = True
                self._listen(view)
            self._disarm()
            self._used_at = time.monotonic()

    def _disarm(self) -> None:
        while self._armed:
            if (tensor := self._armed[-1]()) is not None:
                guards.disarm(tensor)
            self._armed.pop()
        self._is_awake = True

    def end_call(self, frame_id: int) -> None:
        self.calls.discard(frame_id)
        if not (view := self._view()):
            return
        now = self._used_at = time.monotonic()
        if _last_report[0][0] != id(self) or now > _last_report[0][1] + _REPORT_SECONDS:
            _last_report[0] = id(self), now
            view.session.report_use(view.hold_id)
        if self._asked_at is not None and not self.calls and now > self._asked_at + _TURN_SECONDS:
            run_off_main_thread(self._sleep_if_idle)

    def _is_being_called(self) -> bool:
        """Also forget the calls that Ctrl-C has ended, for which PyTorch runs no hook."""
        ended = set(self.calls)
        for top in sys._current_frames().values() if ended else ():
            ended -= {id(frame) for frame, _ in traceback.walk_stack(top)}
        self.calls -= ended
        return bool(self.calls)

    # Sleeping

    def _listen(self, view: View) -> None:
        """Wait to be asked for the mapping, which happens only when the buffer is to move."""
        self._asked_at = None
        if self._swappable:
            session, hold_id = view.session, view.mapping.hold_id
            session.when_reclaimed(hold_id, functools.partial(_on_request, weakref.ref(self)))
            weakref.finalize(view.mapping, session.on_reclaim.pop, hold_id, None).atexit = False

    def answer(self) -> None:
        """Sleep now if the model is idle, and otherwise as soon as it is."""
        self._asked_at, Weights.is_room_short = time.monotonic(), True
        used_at = self._used_at
        time.sleep(max(used_at + _PAUSE_SECONDS - self._asked_at, 0))
        if not (used_at == self._used_at and self._sleep_if_idle()) and (view := self._view()):
            view.session.jobs.submit(functools.partial(_try_again, weakref.ref(self)))

    def is_wanted(self) -> bool:
        """Try again to answer the daemon, and return whether it is still waiting."""
        has_paused = time.monotonic() > self._used_at + _PAUSE_SECONDS
        return self._asked_at is not None and not (has_paused and self._sleep_if_idle())

    def _sleep_if_idle(self) -> bool:
        """Return False if it is worth trying again."""
        if self._is_being_called() or not self._lock.acquire(blocking=False):
            return False
        try:
            view = self._view()
            can_wake = view and (view.session.usable or view.session.inherited)
            if not (view and self._is_mapped and can_wake) or self._must_stay(view):
                self._asked_at = None
                return True
            if not self._are_unused(self._tensors(), view):
                return False
            # From here on, a new use waits for the lock. The checks find the uses under way.
            tensors = self._arm()
            if self.calls or not self._are_unused(tensors, view):
                return False
            if view.gpu and not streams.try_synchronize(view.gpu.users()):
                return False
            self._unmap(view)
            return True
        finally:
            if self._is_mapped:
                self._disarm()
            self._lock.release()

    def sleep(self) -> None:
        run_off_main_thread(self._sleep)

    def _sleep(self) -> None:
        with self._lock:
            if not (view := self._view()):
                return
            if self._is_mapped:
                if self._is_being_called() or self._is_private(view):
                    why = "it is being called" if self.calls else "its weights may have changed"
                    raise InUseError(f"the shared model {quote(self._name)} cannot sleep: {why}")
                if view.gpu:
                    streams.synchronize(view.gpu)
                self._arm()
                self._unmap(view)
                if addresses := view.mapping.addresses:
                    addresses.explain_faults(
                        f"memlease: a view of the shared model {quote(self._name)} was touched "
                        "while the model is asleep. Call memlease.torch.wake(model) first.\n"
                    )
        with contextlib.suppress(InUseError):
            self._swap_out(view.buffer_id)

    def _swap_out(self, buffer_id: int) -> None:
        self._connector.session().call("SwapOutBuffer", pb.SwapOutBufferRequest(id=buffer_id))

    def _arm(self) -> list[Any]:
        self._is_awake, tensors = False, self._tensors()
        for tensor in tensors:
            if type(tensor) is not guards.Asleep:
                self._armed.append(weakref.ref(tensor))
                guards.arm(tensor, self)
        return tensors

    def _unmap(self, view: View) -> None:
        changes = []
        for start in self._range[::_CHUNK] if self._has_changed(view) else ():
            if native.has_private_pages(start, size := min(_CHUNK, self._range.stop - start)):
                changes.append((start, bytes(window(start, size))))
        self._is_mapped, self._asked_at, self._changes = False, None, changes
        for reference in self._armed:
            if (tensor := reference()) is not None:
                guards.empty(tensor)
        view.unmap()

    def _must_stay(self, view: View) -> bool:
        """Return whether the weights are private, or code may have their addresses built in."""
        compiler = sys.modules.get("torch._dynamo.convert_frame")
        has_compiled = vars(compiler).get("FRAME_COUNTER", 1) if compiler else 0
        return bool(self._is_private(view) or has_compiled or (view.gpu and streams.captured_on))

    def _is_private(self, view: View) -> bool:
        """Return whether the process may have changed the weights, and cannot tell where."""
        is_known = view.gpu or native.has_private_pages(self._range.start, 1) is not None
        return view.access.writes or not is_known

    def _has_changed(self, view: View) -> bool:
        return not view.gpu and bool(native.has_private_pages(self._range.start, len(self._range)))

    def _are_unused(self, tensors: list[Any], view: View) -> bool:
        """Return whether these tensors are all that can reach the memory, and none is in use."""
        with torch._C.DisableTorchFunctionSubclass():
            if not tensors or any(each._use_count() > 1 for each in tensors):
                return False
            unique = {id(each): each for each in tensors}.values()
            storages = collections.Counter(each.untyped_storage()._cdata for each in unique)
        del unique
        # A storage is also counted for its Python object, and has a reference to the block.
        if any(torch._C._storage_Use_Count(at) > count + 1 for at, count in storages.items()):
            return False
        if _references([view.live_block()])[0] > len(storages) or inheritance.is_kept(view):
            return False
        # A running method has no count of its own in C++, but it has one in Python.
        places = collections.Counter(map(id, tensors))
        counts = dict(zip(map(id, tensors), _references(tensors), strict=True))
        if not (
            others := [each for each in tensors if counts[id(each)] + 1 > 2 * places[id(each)]]
        ):
            return True
        if time.monotonic() < self._searched_at + _SEARCH_SECONDS:
            return False
        stored = collections.Counter(
            id(item)
            for holder in gc.get_referrers(*others)
            if holder is not others
            and (isinstance(holder, dict | list) or hasattr(holder, "__dict__"))
            for item in gc.get_referents(holder)
        )
        if all(counts[id(each)] + 1 <= stored[id(each)] for each in others):
            return True
        self._searched_at = time.monotonic()
        return False

    def after_fork(self) -> None:
        """If room is short, let the parent swap out what this child may never use."""
        self._lock, self.calls = threading.RLock(), set()
        if (view := self._view()) and not view.gpu and self._swappable:
            if Weights.is_room_short and not (self._is_mapped and self._has_changed(view)):
                self._sleep_if_idle()
            if not self._is_mapped:
                inheritance.report_drop(view)

    # Copying on write

    def protect(self, model: Any) -> None:
        """Guard the tensors on a GPU, where a write to a read-only mapping would be fatal."""
        if not ((view := self._view()) and view.gpu):
            return
        guards.watch_training()
        # Statistics are updated by functions that do not look as if they write.
        for buffer in model.buffers():
            if self.has(buffer) and buffer.nbytes <= _MAX_COPIED_BUFFER:
                buffer.data = buffer.clone()
        for tensor in self._tensors():
            guards.protect(tensor, self)

    def make_private(self) -> None:
        """Put a writable copy in place of the weights, so that every view of them sees it."""
        run_off_main_thread(self._make_private)

    def _make_private(self) -> None:
        with self._lock:
            self._wake(_WAKE_SECONDS)
            if not ((view := self._view()) and (gpu := view.gpu)) or view.access.writes:
                return
            tensors, size = self._tensors(), len(self._range)
            name = f"{self._name[:48]} (private copy {secrets.token_hex(4)})"
            shared = view.buffer_id
            with writing.create(self._connector, name, size, gpu.uuid, "fd") as copy:
                streams.synchronize(gpu)
                target = copy.view(like="torch")
                gpu.copy(target.data_ptr(), self._range.start, size, LEGACY_STREAM)
                gpu.wait(LEGACY_STREAM)
                view.remap(self._connector.session(), copy._info.id, Access.WRITE)
            view.companion = self
            for tensor in tensors:
                guards.unprotect(tensor)
        # Training needs the room, and PyTorch's own allocator would not ask for it.
        with contextlib.suppress(Error):
            self._swap_out(shared)


def _on_request(weights: "weakref.ref[Weights]") -> None:
    if alive := weights():
        alive.answer()


def _try_again(weights: "weakref.ref[Weights]") -> None:
    if (alive := weights()) and alive.is_wanted():
        raise RetryLater


def _address_of(tensor: Any) -> int:
    with torch._C.DisableTorchFunctionSubclass():
        is_plain = torch._C._has_storage(tensor) and not torch._C._dispatch_keys(tensor).has(
            torch._C.DispatchKey.Python
        )
        return int(tensor.untyped_storage().data_ptr()) if is_plain else 0


def _block_of(tensor: Any) -> Block | None:
    return arrays.block_at(_address_of(tensor))


def _references(things: list[Any]) -> list[int]:
    """Return the number of references to each item, without the one in this list."""
    baseline = max(map(sys.getrefcount, [object()]))
    return [count - baseline for count in map(sys.getrefcount, things)]


def _after_fork() -> None:
    for weights in _all.alive():
        weights.after_fork()


fork.register(fork.InChild.RELEASE_MODELS, _after_fork)
