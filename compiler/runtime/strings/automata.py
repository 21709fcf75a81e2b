"""Compile one of RE2's regular expressions to a deterministic automaton, for the longest match."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial, reduce

import numpy as np

from onnxc.runtime.strings.regex import CLASS, ESCAPE, QUOTATION, compile_re2
from onnxc.runtime.tensors import Array

_MOST_NODES, _MOST_STATES, _MOST_MOVES = 100_000, 20_000, 1 << 24
_COUNTS = r"(?:[*+?]|\{\d+(?:,\d*)?\})\??"  # greed makes no difference to the longest match
_TOKEN = re.compile(
    rf"{QUOTATION}|\\x\w\w|\\[0-7]{{1,3}}|{ESCAPE}|{CLASS}|\(\?P?<\w+>|\(\?[imsU-]*[:)]|{_COUNTS}|.",
    re.DOTALL,
)


class _Side(Enum):
    """What lies to one side of a position."""

    EDGE, NEWLINE, WORD, OTHER = range(4)


Edges = tuple[int, ...]  # the codes at which a set of characters starts and stops, in turn
Assertion = Callable[[_Side, _Side], bool]
Fragment = Callable[[int], int]  # adds its nodes in front of one, and returns the first

_ASSERTIONS: dict[str, Assertion] = {
    r"\A": lambda before, _: before is _Side.EDGE,
    r"\z": lambda _, after: after is _Side.EDGE,
    r"\b": lambda before, after: (before is _Side.WORD) != (after is _Side.WORD),
    r"\B": lambda before, after: (before is _Side.WORD) == (after is _Side.WORD),
    "^": lambda before, _: before in (_Side.EDGE, _Side.NEWLINE),
    "$": lambda _, after: after in (_Side.EDGE, _Side.NEWLINE),
}
_ACCEPT = 0


@dataclass(frozen=True)
class Automaton:
    """Three int32 arrays. A state is the offset of its row in `moves`, and state 0 is dead.

    `classes` has a class for each code, and its last is that of all higher codes. Class 0 is the
    end of the text. `starts` has the first state after each byte, and then at the text's start.
    `moves[state + class]` is twice the next state, plus 1 if a match ends before this character.
    """

    classes: Array
    starts: Array
    moves: Array


@lru_cache(maxsize=64)
def automaton_of(pattern: str) -> Automaton:
    """Raises ValueError for a pattern that cannot be read, or that needs too many states."""
    try:
        return _determinized(_Nfa(pattern))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read the regular expression {pattern!r}: {error}") from None


class _Nfa:
    """Thompson's construction. A node leads to its `successors` by a character of its set, or
    else at once, if it has no assertion or that holds.
    """

    def __init__(self, pattern: str) -> None:
        self.successors: list[list[int]] = [[]]
        self.sets: dict[int, Edges] = {}
        self.assertions: dict[int, Assertion] = {}
        self._tokens: list[str] = _TOKEN.findall(pattern)[::-1]
        self.start = self._alternatives(frozenset())(_ACCEPT)
        if self._tokens:
            raise ValueError("a parenthesis was never opened")

    def closure(self, nodes: Iterable[int], before: _Side, after: _Side) -> set[int]:
        reached, waiting = set(nodes), list(nodes)
        while waiting:
            node = waiting.pop()
            holds = self.assertions.get(node)
            if node not in self.sets and (not holds or holds(before, after)):
                waiting += (other for other in self.successors[node] if other not in reached)
                reached.update(self.successors[node])
        return reached

    def _alternatives(self, flags: frozenset[str]) -> Fragment:
        branches: list[list[Fragment]] = [[]]
        while self._tokens and self._tokens[-1] != ")":
            token, parts = self._tokens.pop(), branches[-1]
            if token == "|":
                branches.append([])
            elif re.fullmatch(_COUNTS, token):
                if not parts:
                    raise ValueError(f"there is nothing for {token} to repeat")
                parts[-1] = partial(self._repeated, parts[-1], *_counts(token))
            elif token.startswith(r"\Q"):
                quoted = token[2:].removesuffix(r"\E")
                parts += (self._atom(re.escape(character), flags) for character in quoted)
            elif token.startswith("(") and token.endswith(")"):
                flags = _changed(flags, token[2:-1])
            elif token.startswith("("):
                parts.append(self._alternatives(_changed(flags, token[2:-1] * token.endswith(":"))))
                if not self._tokens:
                    raise ValueError("a parenthesis is never closed")
                self._tokens.pop()
            else:
                parts.append(self._atom(token, flags))
        return lambda last: self._node(*(_chained(parts, last) for parts in branches))

    def _atom(self, token: str, flags: frozenset[str]) -> Fragment:
        if "m" not in flags:
            token = {"^": r"\A", "$": r"\z"}.get(token, token)
        holds = _ASSERTIONS.get(token)
        members = () if holds else _members(token, "".join(sorted(flags & {"i", "s"})))

        def fragment(last: int) -> int:
            node = self._node(last)
            if holds:
                self.assertions[node] = holds
            else:
                self.sets[node] = members
            return node

        return fragment

    def _repeated(self, part: Fragment, least: int, most: int | None, last: int) -> int:
        first = self._node(last)
        if most is None:
            self.successors[first].append(part(first))
        for _ in range(least, most or 0):
            first = self._node(part(first), last)
        for _ in range(least):
            first = part(first)
        return first

    def _node(self, *successors: int) -> int:
        if len(self.successors) == _MOST_NODES:
            raise ValueError("it repeats too much")
        self.successors.append(list(successors))
        return len(self.successors) - 1


def _chained(parts: list[Fragment], last: int) -> int:
    return reduce(lambda following, part: part(following), reversed(parts), last)


def _changed(flags: frozenset[str], change: str) -> frozenset[str]:
    added, _, removed = change.partition("-")
    return flags.union(added).difference(removed)


def _counts(token: str) -> tuple[int, int | None]:
    if token[0] != "{":
        return {"*": (0, None), "+": (1, None), "?": (0, 1)}[token[0]]
    least, comma, most = token.strip("{}?").partition(",")
    if most and int(most) < int(least):
        raise ValueError(f"the counts in {token} are the wrong way round")
    return int(least), int(most) if most else None if comma else int(least)


@lru_cache(maxsize=256)
def _members(atom: str, flags: str) -> Edges:
    """Let `re` try every character. If the atom speaks only of ASCII, the others are all alike."""
    if len(atom) == 1 and atom not in ".[\\" and "i" not in flags:
        return ord(atom), ord(atom) + 1
    is_ascii = atom.isascii() and "i" not in flags and not re.search(r"\\[pPx0-7]", atom)
    count = 129 if is_ascii else sys.maxunicode + 1
    everything = np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    runs = compile_re2(f"(?{flags}:{atom})+").finditer(everything)
    return tuple(edge for run in runs for edge in run.span() if edge < count)


def _side_of(code: int) -> _Side:
    if re.fullmatch(r"\w", chr(code), re.ASCII):
        return _Side.WORD
    return _Side.NEWLINE if chr(code) == "\n" else _Side.OTHER


def _classified(sets: Iterable[Edges]) -> tuple[Array, Array]:
    """Return the class of each code, from 1, and one code of each class. No set splits a class."""
    distinct = list(dict.fromkeys([*sets, _members(r"\w", ""), _members("\n", "")]))
    firsts = np.unique([0, *(edge for edges in distinct for edge in edges)])
    memberships = np.stack([_contains(edges, firsts) for edges in distinct], axis=1)
    _, chosen, classes = np.unique(memberships, return_index=True, return_inverse=True, axis=0)
    lengths = np.diff(firsts, append=firsts[-1] + 1)
    return np.repeat(classes.ravel() + 1, lengths), firsts[chosen]


def _contains(edges: Edges, codes: Array) -> Array:
    return np.asarray(np.searchsorted(edges, codes, "right") % 2, bool)


def _determinized(nfa: _Nfa) -> Automaton:
    """A state is the nodes that the text so far leads to, and its last character's kind."""
    classes, samples = _classified(nfa.sets.values())
    sides = [_Side.EDGE, *map(_side_of, samples.tolist())]
    taken = {x: (np.flatnonzero(_contains(x, samples)) + 1).tolist() for x in {*nfa.sets.values()}}
    states: list[tuple[frozenset[int], _Side]] = [(frozenset(), _Side.OTHER)]
    numbers = {states[0]: 0}

    def state_of(nodes: Iterable[int], before: _Side) -> int:
        key = frozenset(nodes), before if nodes and nfa.assertions else _Side.OTHER
        if key not in numbers:
            if len(states) >= min(_MOST_STATES, _MOST_MOVES // len(sides)):
                raise ValueError("it needs too many states")
            numbers[key] = len(states)
            states.append(key)
        return numbers[key] * len(sides)

    starts = [state_of([nfa.start], side) for side in (*map(_side_of, range(256)), _Side.EDGE)]
    moves = []
    for nodes, before in states:  # which grows meanwhile
        reached = {after: nfa.closure(nodes, before, after) for after in _Side}
        targets: list[list[int]] = [[] for _ in sides]
        for after, closure in reached.items():
            for node in closure & nfa.sets.keys():
                for number in (n for n in taken[nfa.sets[node]] if sides[n] is after):
                    targets[number] += nfa.successors[node]
        moves += [2 * state_of(x, s) + (_ACCEPT in reached[s]) for x, s in zip(targets, sides)]
    return Automaton(*(np.array(table, np.int32) for table in (classes, starts, moves)))
