"""From a source, such as text or sound, to what a decoder attends to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxc.errors import InputError
from onnxc.generation.programs import ports
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.model import Model
from onnxc.runtime.tensors import Array


class Encoder:
    def __init__(
        self, encoder: Artifact, projector: Artifact | None, threads: int | None, device: int
    ) -> None:
        self._encoder = Model(encoder, threads, device)
        self._projector = projector and Model(projector, threads, device)
        self._inputs = {info.name: info for info in encoder.inputs}
        self.takes_tokens = ports.TOKENS in self._inputs

    def run(self, tokens: Sequence[int] | None, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Return the decoder's inputs that stay the same from token to token."""
        feed = self._feed(tokens, inputs)
        states, *crossed = self._encoder.run(None, feed)
        if len(states) != 1:
            raise InputError(f"inputs has a batch of {len(states)}: use generate_batch for several")
        mask = np.asarray(feed.get(ports.MASK, ()), np.int64)
        if mask.shape != states.shape[:2]:
            mask = np.ones(states.shape[:2], np.int64)
        source = {ports.ENCODER_STATES: states, ports.ENCODER_MASK: mask}
        if not self._projector:
            return source | {info.name: x for info, x in zip(self._encoder.outputs[1:], crossed)}
        projected = self._projector(*(source[info.name] for info in self._projector.inputs))
        return source | {info.name: x for info, x in zip(self._projector.outputs, projected)}

    def _feed(self, tokens: Sequence[int] | None, inputs: Mapping[str, Any]) -> dict[str, Any]:
        feed = dict(inputs)
        if tokens is not None:
            if ports.TOKENS not in self._inputs.keys() - feed.keys():
                raise InputError(f"the encoder takes no prompt here, but inputs={[*self._inputs]}")
            if not tokens:
                raise InputError("the prompt is empty")
            feed[ports.TOKENS] = [tokens]
        for name, value in feed.items():
            if name in self._inputs and np.ndim(value) == len(self._inputs[name].shape) - 1:
                feed[name] = np.asarray(value)[None]  # one sample, without a batch axis
        if ports.MASK in self._inputs and ports.TOKENS in feed:
            feed.setdefault(ports.MASK, np.ones(np.shape(feed[ports.TOKENS]), np.int64))
        return feed
