"""Calls to a compiled decoder, and the state that passes from one call to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxc.errors import InputError
from onnxc.generation.programs import ports
from onnxc.generation.programs.caches import CacheLayout, capacity_for
from onnxc.generation.programs.engines import Move, Tensor, open_engine
from onnxc.generation.programs.ports import DecoderNotes
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.tensors import Array

_CHUNK = 512  # tokens of a prompt in one call: enough to share the weights, and little to store
_PROBE_TOLERANCE = 1e-3


@dataclass(eq=False)
class State:
    """What a decoder knows of a batch of sequences, which have seen `lengths` tokens.

    `tensors` are its inputs: caches with room for `capacity` rows, the states that it returns
    anew, and an encoder's results. `has_switched` tells on which side of the decoder's `switch`
    they were computed.
    """

    tensors: dict[str, Tensor]
    lengths: list[int]
    capacity: int = 0
    has_switched: bool = False


class Decoder:
    """It holds no state of its own, so any number of generations may use it at once."""

    def __init__(self, artifact: Artifact, threads: int | None, device: int) -> None:
        self.engine = open_engine(artifact, threads, device)
        self._notes = DecoderNotes(**artifact.notes["decoder"])
        self._inputs = {info.name: info for info in artifact.inputs}
        layouts = self._notes.caches.items()
        self._caches = {name: CacheLayout(self._inputs[name], **axes) for name, axes in layouts}
        batch, length = self._inputs[ports.TOKENS].shape
        self.takes_batches = batch != 1
        self.switch = self._notes.switch or math.inf
        self.vocabulary = artifact.outputs[0].shape[-1]
        self._chunk = 1 if length == 1 else None if self._notes.may_lack_mask else _CHUNK

    @property
    def can_rewind(self) -> bool:
        """Whether tokens can be forgotten, by using fewer rows of the caches."""
        return not self._notes.carried

    @property
    def can_verify(self) -> bool:
        """Whether one call gives the logits after several guesses, and those can be taken back."""
        return self.can_rewind and ports.KEPT in self._inputs and self.chunk > 1

    @property
    def chunk(self) -> int:
        """The most tokens that a call takes."""
        if self._chunk is None:
            self._chunk = _CHUNK if self._masks_later_tokens() else 1
        return self._chunk

    def start(self, source: Mapping[str, Array]) -> State:
        """Return the state of one sequence with no tokens. `source` is from the encoder."""
        tensors = {
            name: self.engine.placed(x) for name, x in source.items() if name in self._inputs
        }
        for info in map(self._inputs.__getitem__, self._notes.carried):
            sizes = (size if isinstance(size, int) else 0 for size in info.shape[1:])
            tensors[info.name] = self.engine.zeros((1, *sizes), info.dtype)
        return State(tensors, [0])

    def read(self, state: State, history: Sequence[int], keep: int = 1) -> Array:
        """Bring one sequence to the end of its history. Return the logits after the last `keep`."""
        if (is_beyond := len(history) > self.switch) != state.has_switched:
            state.tensors |= self.start({}).tensors
            state.lengths, state.has_switched = [0], is_beyond
        self._reserve(state, len(history))
        # The first chunk is the short one, unless it has to reach the other side of the switch.
        floor = max(state.lengths[0], int(self.switch) if is_beyond else 0)
        for end in range(len(history), floor, -self.chunk)[:0:-1]:
            self.step(state, [history[state.lengths[0] : end]], keep=0)
        logits: Array = self.step(state, [history[state.lengths[0] :]], keep)[0]
        return logits

    def step(self, state: State, tokens: Sequence[Sequence[int]], keep: int = 1) -> Array:
        """Feed equally many tokens to each sequence. Return logits as [batch, keep, vocabulary]."""
        logits, *successors = self.engine.invoke(self.arguments(state, tokens, keep))
        state.tensors.update(zip(self._notes.carried, successors))
        state.lengths = [length + len(tokens[0]) for length in state.lengths]
        logits = logits.reshape(len(tokens), -1, logits.shape[-1])
        kept: Array = logits[:, logits.shape[1] - keep :].astype(np.float32, copy=False)
        return kept

    def arguments(self, state: State, tokens: Sequence[Sequence[int]], keep: int) -> list[Tensor]:
        """Return the inputs of a call, in order."""
        past, count = max(state.lengths), len(tokens[0])
        self._reserve(state, past + count)
        lengths, rows = np.array(state.lengths)[:, None], np.arange(past + count)
        is_left = self._notes.padding == "left"
        made = {
            ports.TOKENS: tokens,
            ports.MASK: rows >= past - lengths if is_left else rows < lengths + count,
            ports.POSITIONS: lengths + rows[:count],
            ports.CACHE_POSITIONS: rows[past:],
            ports.PAST: np.empty((past, 0)),
            ports.KEPT: np.empty((keep, 0)),
            ports.CAPACITY: np.empty((state.capacity, 0)),
        }
        return [
            np.asarray(made[name], info.dtype) if name in made else state.tensors[name]
            for name, info in self._inputs.items()
        ]

    def can_join(self, first: State, second: State) -> bool:
        """Return whether the model can take the two in one batch."""
        if not self.takes_batches or first.has_switched != second.has_switched:
            return False
        if first.lengths != second.lengths and not self._notes.padding:
            return False
        others = (name for name in first.tensors if name not in self._caches)
        is_alike = all(first.tensors[x].shape == second.tensors[x].shape for x in others)
        return is_alike or ports.ENCODER_MASK in self._inputs

    def joined(self, sequences: Sequence[tuple[State, int]]) -> State:
        """Return a new batch of some sequences of other states, which have all seen tokens."""
        lengths = [state.lengths[n] for state, n in sequences]
        result = State({}, lengths, capacity_for(max(lengths)), sequences[0][0].has_switched)
        states = dict.fromkeys(state for state, _ in sequences)
        caches = dict(self._empty_caches(len(lengths), result.capacity))
        for name, tensor in sequences[0][0].tensors.items():
            is_source = name not in caches and name not in self._notes.carried
            if is_source and len(states) == 1 and tensor.shape[0] == 1:
                result.tensors[name] = tensor  # which the decoder broadcasts
                continue
            parts = [(state.tensors[name], n) for state, n in sequences]
            result.tensors[name] = caches[name] if name in caches else self._stacked(parts)
        moves = []
        for place, (state, n) in enumerate(sequences):
            used = self._rows(state, n)
            shift = self._rows(result, place).start - used.start
            moves += [
                Move(caches[name], (place, *to), state.tensors[name], (n, *at), (1, *extent))
                for name, layout in self._caches.items()
                for to, at, extent in layout.boxes(used, shift)
            ]
        self.engine.move(moves)
        return result

    def reorder(self, state: State, parents: Sequence[int]) -> None:
        """Make each sequence a copy of its parent. All have the same source and length."""
        changed = {n: parent for n, parent in enumerate(parents) if n != parent}
        if not changed:
            return
        for name in self._notes.carried:
            state.tensors[name] = self._stacked([(state.tensors[name], n) for n in parents])
        # A parent that is itself replaced is first set aside. Caches of one shape take turns there.
        aside = {n: place for place, n in enumerate(changed.keys() & changed.values())}
        spare, moves = cache(self.engine.empty), []
        for name, layout in self._caches.items():
            [(corner, _, rows)] = layout.boxes(range(state.lengths[0]))
            own, extent = state.tensors[name], (1, *rows)
            saved = spare((len(aside), *rows), own.dtype)
            moves += [Move(saved, (aside[n], *corner), own, (n, *corner), extent) for n in aside]
            for n, parent in changed.items():
                source, place = (saved, aside[parent]) if parent in aside else (own, parent)
                moves.append(Move(own, (n, *corner), source, (place, *corner), extent))
        self.engine.move(moves)

    def _stacked(self, parts: Sequence[tuple[Tensor, int]]) -> Tensor:
        """Join one sequence of each tensor. Shorter sources end in zeros, which masks hide."""
        sizes = tuple(map(max, zip(*(tensor.shape[1:] for tensor, _ in parts))))
        result, corner = (
            self.engine.zeros((len(parts), *sizes), parts[0][0].dtype),
            [0] * len(sizes),
        )
        self.engine.move(
            Move(result, (place, *corner), tensor, (n, *corner), (1, *tensor.shape[1:]))
            for place, (tensor, n) in enumerate(parts)
        )
        return result

    def _empty_caches(self, batch: int, capacity: int) -> Iterator[tuple[str, Tensor]]:
        return zip(self._caches, self.engine.empty_caches(self._caches.values(), batch, capacity))

    def _rows(self, state: State, sequence: int) -> range:
        length = state.lengths[sequence]
        start = max(state.lengths) - length if self._notes.padding == "left" else 0
        return range(start, start + length)

    def _reserve(self, state: State, rows: int) -> None:
        """Grow the caches one by one, so that few of them exist twice at any time."""
        if rows <= state.capacity:
            return
        capacity, used = capacity_for(rows), range(max(state.lengths))
        for name, larger in self._empty_caches(batch := len(state.lengths), capacity):
            for to, at, extent in self._caches[name].boxes(used):
                old = state.tensors[name]
                self.engine.move([Move(larger, (0, *to), old, (0, *at), (batch, *extent))])
            state.tensors[name] = larger
        state.capacity = capacity

    def _masks_later_tokens(self) -> bool:
        """Tracing a model on one token can drop its causal mask. Only its answers show that."""
        together, apart = self.start({}), self.start({})
        keep = 2 if ports.KEPT in self._inputs else 1
        expected = np.concatenate([self.step(apart, [[token]])[0] for token in range(3)])[-keep:]
        try:
            self.step(together, [[0]])
            actual = self.step(together, [[1, 2]], keep)[0]
        except InputError:
            return False
        return bool(np.abs(actual - expected).max() <= _PROBE_TOLERANCE * np.abs(expected).max())
