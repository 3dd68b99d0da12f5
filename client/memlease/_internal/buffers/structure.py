"""Plain containers of arrays, numbers and text, as JSON. docs/formats.md specifies the encoding.

Decoding runs no code of the writer's choosing, so any user can read such a value.
"""

import base64
import json
import math
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy

from memlease._internal.buffers import sources
from memlease._internal.buffers.packing import Packer

Path = tuple[object, ...]

_MAX_DEPTH = 100
_MAX_INLINE = 1024  # Longer text and bytes are stored as arrays.
_MAX_INTEGER = 1 << 63
_TEXT = "utf-8", "surrogatepass"


class NotPlain(Exception):
    """The value has a part that only pickle can store."""


def is_bare(value: Any) -> bool:
    """Return whether a value is an array or a tensor with nothing to it but its elements."""
    if sources.is_array(value):
        return True
    is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    return is_tensor and _is_plain_tensor(value) and not (value.requires_grad and value.is_leaf)


def is_lazy(tensor: Any) -> bool:
    """Return whether a tensor's values are the conjugates or the negatives of its memory."""
    return bool(tensor.is_conj() or tensor.is_neg())


def _is_plain_tensor(value: Any) -> bool:
    if not sources.is_dense_tensor(value):
        return False
    torch = sys.modules["torch"]
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not vars(value)


def to_bytes(tree: Any) -> bytes:
    return json.dumps(tree, ensure_ascii=False, separators=(",", ":")).encode(*_TEXT)


class Encoder:
    """Turns a value into JSON's types, and adds its arrays to a packer.

    Lists, dicts, sets and arrays are numbered in the order in which they start. A later occurrence
    of the same object refers to that number.
    """

    def __init__(self, packer: Packer, *, is_flat: bool) -> None:
        """A flat value is one array or a dict of arrays, which are stored as plainly as can be."""
        self._packer, self._is_flat = packer, is_flat
        self._numbers: dict[int, int] = {}
        self._nested_tuples: set[int] = set()

    def encode(self, value: Any, path: Path = ()) -> Any:
        kind = type(value)
        if _is_literal(value):
            return value
        if len(path) > _MAX_DEPTH:
            raise NotPlain
        if kind in (tuple, frozenset):
            # A tuple is written again at each occurrence, which must not multiply the work.
            if any(type(each) in (tuple, frozenset) for each in value):
                if id(value) in self._nested_tuples and len(path) > 8:
                    raise NotPlain
                self._nested_tuples.add(id(value))
            return {kind.__name__: self._items(value, path)}
        if (scalar := self._scalar(value, path)) is not None:
            return scalar
        is_array = sources.is_array(value) or _is_plain_tensor(value)
        if id(value) in self._numbers:
            if is_array:  # The layout lists it under each of its keys.
                self._array(value, path)
            return {"same": self._numbers[id(value)]}
        self._numbers[id(value)] = len(self._numbers)
        if is_array:
            return self._array(value, path)
        if kind is list:
            return self._items(value, path)
        if kind is set:
            return {"set": self._items(value, path)}
        if kind is bytearray:
            return {"bytearray": self._bytes(value, path)}
        if kind is dict:
            return {"dict": self._pairs(value, path)}
        if kind is OrderedDict:  # A state dict keeps its modules' versions in an attribute.
            pairs = self._pairs(value, path)
            return {"ordered_dict": pairs, "attributes": self._pairs(vars(value), path)}
        raise NotPlain

    def _items(self, items: Any, path: Path) -> list[Any]:
        return [
            each if _is_literal(each) else self.encode(each, (*path, index))
            for index, each in enumerate(items)
        ]

    def _pairs(self, items: dict[Any, Any], path: Path) -> list[Any]:
        return [
            [self.encode(key, (*path, "key")), self.encode(each, (*path, key))]
            for key, each in items.items()
        ]

    def _scalar(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind is int:
            return {"int": hex(value)}
        if kind is float:
            return {"float": repr(value)}
        if kind is complex:
            return {"complex": [self.encode(value.real), self.encode(value.imag)]}
        if kind is str:
            return {"text": self._bytes(value.encode(*_TEXT), path)}
        if kind is bytes:
            return {"bytes": self._bytes(value, path)}
        is_scalar = isinstance(value, numpy.generic) and kind is value.dtype.type
        if is_scalar and sources.is_plain_dtype(value.dtype):
            return {"scalar": self._packer.add(value, _key(path), move=False)}
        return None

    def _bytes(self, data: bytes | bytearray, path: Path) -> str | int:
        if len(data) > _MAX_INLINE:
            return self._packer.add_bytes(data, _key(path))
        return base64.b64encode(data).decode()

    def _array(self, value: Any, path: Path) -> dict[str, Any]:
        if sources.is_array(value):
            return {"array": self._packer.add(value, _key(path), c_order=self._is_flat)}
        if is_lazy(value) and not self._is_flat:  # Resolving it would cut it off from its aliases.
            raise NotPlain
        data = value.detach().resolve_conj().resolve_neg()
        node = {"array": self._packer.add(data, _key(path))}
        if type(value) is not type(data):
            node["parameter"] = True
        if value.requires_grad and value.is_leaf:
            node["requires_grad"] = True
        return node


def _is_literal(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-_MAX_INTEGER <= value < _MAX_INTEGER)
    if kind is float:
        return math.isfinite(value)
    return len(value) <= _MAX_INLINE if kind is str else value is None or kind is bool


def _key(path: Path) -> str:
    return ".".join(map(str, path))


class Decoder:
    """Rebuilds a value. `array(index, convert)` returns one of the layout's arrays."""

    def __init__(self, array: Callable[[int, bool], Any]) -> None:
        self._array = array
        self._objects: list[Any] = []

    def load(self, data: Any) -> Any:
        return self._decode(json.loads(str(data, *_TEXT)))

    def _decode(self, node: Any) -> Any:
        if type(node) is list:
            items = self._numbered([])
            items += [self._decode(each) if type(each) in (list, dict) else each for each in node]
            return items
        if type(node) is not dict:
            return node
        match node:
            case {"array": int(index)}:
                return self._numbered(_with_flags(self._array(index, True), node))
            case {"same": int(number)}:
                return self._objects[number]
            case {"dict": pairs}:
                return self._fill(self._numbered({}), pairs)
            case {"ordered_dict": pairs, "attributes": attributes}:
                ordered = self._fill(self._numbered(OrderedDict()), pairs)
                self._fill(vars(ordered), attributes)
                return ordered
            case {"set": members}:
                (found := self._numbered(set())).update(map(self._decode, members))
                return found
            case {"tuple": members}:
                return tuple(map(self._decode, members))
            case {"frozenset": members}:
                return frozenset(map(self._decode, members))
        return self._scalar(node)

    def _scalar(self, node: dict[str, Any]) -> Any:
        match node:
            case {"int": str(text)}:
                return int(text, 16)
            case {"float": str(text)}:
                return float(text)
            case {"complex": [real, imaginary]}:
                return complex(self._decode(real), self._decode(imaginary))
            case {"text": data}:
                return str(self._bytes(data), *_TEXT)
            case {"bytes": data}:
                return bytes(self._bytes(data))
            case {"bytearray": data}:
                return self._numbered(bytearray(self._bytes(data)))
            case {"scalar": int(index)}:
                return self._array(index, False).copy()[()]
        raise ValueError(f"{next(iter(node), '')!r} is not a kind of value")

    def _bytes(self, data: str | int) -> Any:
        return base64.b64decode(data) if isinstance(data, str) else self._array(data, False).data

    def _fill(self, target: Any, pairs: list[Any]) -> Any:
        for key, each in pairs:
            decoded = self._decode(key)
            target[decoded] = self._decode(each)
        return target

    def _numbered(self, value: Any) -> Any:
        self._objects.append(value)
        return value


def _with_flags(array: Any, node: dict[str, Any]) -> Any:
    if not hasattr(array, "requires_grad"):  # The reader has asked for NumPy's or CuPy's arrays.
        return array
    requires_grad = bool(node.get("requires_grad"))
    if node.get("parameter"):
        return sys.modules["torch"].nn.Parameter(array, requires_grad)
    return array.requires_grad_() if requires_grad else array
