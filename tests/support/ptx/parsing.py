"""Read the text of a PTX module that has one kernel."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

_TABLE = re.compile(r"\.(?:global|const) \.align \d+ \.b8 (\S+)\[(\d+)\] = \{(.*?)\};", re.S)
_PREFIX = re.compile(r"\s*(?:[{}]|([$\w]+):(?!:))\s*")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_SPECIAL = {"%tid.x": "u4", "%ctaid.x": "u4"}


class PtxError(AssertionError):
    """The kernel did something that the ISA leaves undefined."""


class Register(NamedTuple):
    name: str
    bits: np.dtype
    is_negated: bool = False


class Address(NamedTuple):
    base: Register | int | str
    offset: int


@dataclass(frozen=True)
class Instruction:
    """An operand is a register, an address, a number's bits, a name, or a list of such."""

    text: str
    guard: Register | None
    name: str
    qualifiers: tuple[str, ...]
    operands: tuple

    @property
    def type(self):
        return self.qualifiers[-1]

    def which(self, choices, default=None):
        """Return the first of the qualifiers that is among some choices."""
        return next((x for x in self.qualifiers if x in choices), default)


class Kernel:
    """`places` has each variable's offset in its space, and `tables` the constants' bytes."""

    def __init__(self, ptx):
        ptx = re.sub(r"//.*", "", ptx)
        self.tables = {name: _table(int(size), data) for name, size, data in _TABLE.findall(ptx)}
        self.places = dict.fromkeys(re.findall(r"\.extern \.shared .*?(\w+)\[\]", ptx), 0)
        self.code, self.labels, self.local_bytes = [], {}, 0
        self._registers = dict(_SPECIAL)
        head, _, body = ptx[ptx.index(".entry") :].partition("{")
        self.parameters = re.findall(r"\.param [^,)]*?(\w+)\s*[,)]", head)
        for statement in re.split(r"\n\.\w+", body)[0].split(";"):
            while prefix := _PREFIX.match(statement):
                self.labels[prefix[1]], statement = len(self.code), statement[prefix.end() :]
            if (statement := statement.strip()).startswith("."):
                self._declare(statement)
            elif statement:
                self.code.append(self._instruction(statement))

    def _declare(self, statement):
        if local := re.match(r"\.local .*?(\w+)\[(\d+)\]", statement):
            self.places[local[1]] = self.local_bytes
            self.local_bytes += -(-int(local[2]) // 16) * 16
        elif registers := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.S):
            kind, names = registers.groups()
            width = 32 if kind.endswith("x2") else int(re.sub(r"\D", "", kind) or 8)
            for name in re.sub(r"<\d+>|\s", "", names).split(","):
                self._registers[name] = "?" if kind == "pred" else f"u{width // 8}"

    def _instruction(self, text):
        guard, opcode, rest = _INSTRUCTION.match(text).groups()
        name, *qualifiers = opcode.split(".")
        operands = tuple(map(self._operand, _OPERAND.findall(rest)))
        guard = guard and self._operand(guard)
        return Instruction(" ".join(text.split()), guard, name, tuple(qualifiers), operands)

    def _operand(self, text):
        text = text.strip()
        if text[0] == "{" or "|" in text:
            return [self._operand(part) for part in re.split(r"[,|]", text.strip("{}"))]
        if text[0] == "[":
            base, _, offset = text[1:-1].partition("+")
            return Address(self._operand(base), int(offset or "0", 0))
        if text[:2].lower() in ("0f", "0d"):
            return int(text[2:], 16)
        if re.fullmatch(r"-?\d\w*", text):
            return int(text.rstrip("U"), 0)
        name = text.lstrip("!")
        bits = self._registers.get(name) or self._registers.get(name.rstrip("0123456789"))
        return Register(name, np.dtype(bits), name != text) if bits else self.places.get(name, name)


def _table(size, data):
    table, given = np.zeros(size, np.uint8), [int(x) for x in data.split(",")]
    table[: len(given)] = given
    return table


parse = cache(Kernel)
