"""Runs a pickle's opcodes without importing or calling anything that it names.

`pickle.Unpickler` with its own `find_class` would be faster, but it cannot be bounded: a few bytes make it
allocate gigabytes for its memo, or overflow the C stack while it hashes a nested tuple.
"""

import codecs
import struct
from collections.abc import Callable
from itertools import islice
from typing import Any

from restpoint._foreign.pickle.rebuild import Placeholder, add_to_set, call, check_key, set_items, with_state

SIZE_LIMIT = 100_000_000
OPCODE_LIMIT = 5_000_000
DEPTH_LIMIT = 100
_LONG_LIMIT = 1024

_CONSTANTS: dict[int, object] = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_NUMBERS = {ord("M"): struct.Struct("<H"), ord("J"): struct.Struct("<i"), ord("G"): struct.Struct(">d")}
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})


class PickleError(Exception):
    """A pickle is invalid or past a limit. The message goes on from a file's name."""


class CutOffError(PickleError):
    """The data ends before the pickle does."""


def _utf8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _latin1(data: bytes) -> str:
    return data.decode("latin-1")


def _bounded(digits: bytes) -> bytes:
    if len(digits) > _LONG_LIMIT:
        raise PickleError(f"has a pickled number of {len(digits):,} bytes, past the limit of {_LONG_LIMIT:,}")
    return digits


def _long(data: bytes) -> int:
    return int.from_bytes(_bounded(data), "little", signed=True)


# Values that follow their length, which has this many bytes.
_SIZED: dict[int, tuple[int, Callable[[bytes], object]]] = {
    0x8C: (1, _utf8),
    ord("X"): (4, _utf8),
    0x8D: (8, _utf8),
    ord("U"): (1, _latin1),
    ord("T"): (4, _latin1),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x8A: (1, _long),
    0x8B: (4, _long),
}
# Values of protocol 0, which end with their line.
_LINES: dict[int, Callable[[bytes], object]] = {
    ord("I"): lambda line: line == b"01" if line in (b"00", b"01") else int(_bounded(line)),
    ord("L"): lambda line: int(_bounded(line).rstrip(b"L")),
    ord("F"): float,
    ord("V"): lambda line: line.decode("raw-unicode-escape"),
    ord("S"): lambda line: _latin1(codecs.escape_decode(line[1:-1])[0]),
}


def unpickle(
    data: bytes, start: int = 0, *, storage: Callable[[Any], object] | None = None, limit: int = OPCODE_LIMIT
) -> tuple[Any, int]:
    """Give the value pickled at `start`, and where it ends. `storage` stands in for each persistent id.

    Plain containers and a Placeholder's `items` are checked for depth and size, so callers may walk them freely.
    Its other contents are not.
    """
    machine = _Machine(data, start, storage)
    try:
        value = machine.run(limit)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        if isinstance(error, IndexError | struct.error) and machine.position + 8 > len(data):
            raise CutOffError("is cut off in its pickle") from None
        raise PickleError(f"has an invalid pickle near byte {machine.position:,} ({str(error)[:100]})") from None
    _check_extent(value, limit)
    return value, machine.position


def _check_extent(value: object, limit: int) -> None:
    """Refuse a value that nests too deep or unfolds too far. A shared container counts for each place that holds it."""
    level, left = [value], limit
    for _ in range(DEPTH_LIMIT + 1):
        level = [item.items if type(item) is Placeholder else item for item in level]
        containers: list[Any] = [item for item in level if type(item) in _CONTAINERS or isinstance(item, dict)]
        if not containers:
            return
        left -= sum(map(len, containers))
        if left < 0:
            raise PickleError(f"has a pickle that unfolds to more values than the limit of {limit:,}")
        level = [item for group in containers for item in (group.values() if isinstance(group, dict) else group)]
    raise PickleError(f"has a pickle that nests deeper than the limit of {DEPTH_LIMIT} levels")


class _Machine:
    """The stack machine that runs the opcodes."""

    def __init__(self, data: bytes, start: int, storage: Callable[[Any], object] | None) -> None:
        self.position = start
        self._data = data
        self._storage = storage
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._copies_left = 4 * len(data) + 1_000_000

    def run(self, limit: int) -> Any:
        """Run up to STOP. The commonest opcodes are inlined, since a large job's DCP metadata has millions."""
        data, stack, memo, marks, at = self._data, self._stack, self._memo, self._marks, self.position
        push, slot_at = stack.append, struct.Struct("<I").unpack_from
        try:
            for _ in range(limit):
                code = data[at]
                at += 1
                if code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif code == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif code == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 0x6A:  # LONG_BINGET
                    push(memo[slot_at(data, at)[0]])
                    at += 4
                elif code == 0x7D:  # EMPTY_DICT
                    push({})
                elif code == 0x72:  # LONG_BINPUT
                    memo[slot_at(data, at)[0]] = stack[-1]
                    at += 4
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                    stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif code in _NUMBERS:
                    push(_NUMBERS[code].unpack_from(data, at)[0])
                    at += _NUMBERS[code].size
                elif code == 0x2E:  # STOP
                    return stack.pop()
                else:
                    self.position = at
                    self._other(chr(code))
                    at = self.position
        finally:
            self.position = at
        raise PickleError(f"has a pickle of more opcodes than the limit of {limit:,}")

    def _other(self, code: str) -> None:
        stack = self._stack
        match code:
            case "R" | "\x81":  # REDUCE, NEWOBJ
                arguments = stack.pop()
                stack[-1] = self._call(stack[-1], arguments)
            case "u":
                items = self._marked()
                set_items(stack[-1], items)
            case "b":
                self._build(stack.pop())
            case "]":
                stack.append([])
            case "e":
                items = self._marked()
                self._list().extend(items)
            case "q":
                self._memo[self._count(1)] = stack[-1]
            case "t":
                stack.append(tuple(self._marked()))
            case _ if ord(code) in _SIZED:
                width, convert = _SIZED[ord(code)]
                stack.append(convert(self._take(self._count(width))))
            case "a":
                item = stack.pop()
                self._list().append(item)
            case "s":
                set_items(stack[-3], stack[-2:])
                del stack[-2:]
            case "Q" if self._storage:
                stack[-1] = self._storage(stack[-1])
            case "c":
                stack.append(self._global(_utf8(self._line()), _utf8(self._line())))
            case "\x93":  # STACK_GLOBAL
                stack[-2:] = [self._global(*stack[-2:])]
            case "\x80" | "\x95":  # PROTO, FRAME
                self._take(1 if code == "\x80" else 8)
            case _:
                self._rare(code)

    def _rare(self, code: str) -> None:
        stack = self._stack
        match code:
            case _ if ord(code) in _LINES:
                stack.append(_LINES[ord(code)](self._line()))
            case "p":
                self._memo[int(self._line()[:9])] = stack[-1]
            case "g":
                stack.append(self._memo[int(self._line()[:9])])
            case "\x8f":  # EMPTY_SET
                self._spend(256)
                stack.append(set())
            case "\x90":  # ADDITEMS
                items = self._marked()
                add_to_set(stack[-1], items)
            case "\x91":  # FROZENSET
                self._spend(256)
                stack.append(frozenset(map(check_key, self._marked())))
            case "l":
                stack.append(self._marked())
            case "d":
                items = self._marked()
                stack.append({})
                set_items(stack[-1], items)
            case "\x92":  # NEWOBJ_EX
                stack[-3:] = [self._call(stack[-3], (*stack[-2][:64], stack[-1]))]
            case "i":
                maker = self._global(_utf8(self._line()), _utf8(self._line()))
                stack.append(self._call(maker, tuple(self._marked())))
            case "o":
                maker, *arguments = self._marked()
                stack.append(self._call(maker, tuple(arguments)))
            case "\x82" | "\x83" | "\x84":  # A name from copyreg's table of extensions.
                stack.append(Placeholder(f"extension {self._count(1 << (ord(code) - 0x82))}"))
            case "0" if self._marks and self._marks[-1] == len(stack):
                self._marks.pop()
            case "0":
                stack.pop()
            case "1":
                self._marked()
            case "2":
                stack.append(stack[-1])
            case "\x98":  # READONLY_BUFFER
                pass
            case _:
                raise PickleError(f"has the unknown pickle opcode {ord(code):#04x} at byte {self.position - 1:,}")

    def _call(self, maker: object, arguments: tuple[Any, ...]) -> object:
        if not isinstance(maker, Placeholder) or type(arguments) is not tuple:
            return Placeholder("call", (maker, arguments))
        return call(maker.name, arguments, self._spend)

    def _build(self, state: object) -> None:
        """Carry out BUILD. A NumPy array gets its values after it is memoized, so the memo may need the result."""
        target = self._stack[-1]
        built = self._stack[-1] = with_state(target, state)
        if built is not target:
            for slot in list(islice(reversed(self._memo), 64)):
                if self._memo[slot] is target:
                    self._memo[slot] = built

    def _spend(self, count: int) -> None:
        self._copies_left -= count
        if self._copies_left < 0:
            raise PickleError("has a pickle that copies its data past the limit of four times its size")

    def _global(self, module: str, name: str) -> Placeholder:
        return Placeholder(module[:200] + "." + name[:200])

    def _list(self) -> Any:
        top = self._stack[-1]
        return top.elements if isinstance(top, Placeholder) else top

    def _marked(self) -> list[Any]:
        first = self._marks.pop()
        items = self._stack[first:]
        del self._stack[first:]
        return items

    def _take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            raise CutOffError("is cut off in its pickle")
        return self._data[start : self.position]

    def _count(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> bytes:
        end = self._data.find(b"\n", self.position)
        return self._take((len(self._data) if end < 0 else end) + 1 - self.position)[:-1]
