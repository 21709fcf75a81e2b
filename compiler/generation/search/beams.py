"""Beam search, which ranks and ends its hypotheses as transformers does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxc.errors import InputError
from onnxc.generation.programs.decoder import Decoder, State
from onnxc.generation.search import sampling
from onnxc.generation.search.continuation import Continuation
from onnxc.runtime.tensors import Array


class _Beam(NamedTuple):
    """`parent` is the sequence of the decoder's state that it continues."""

    score: float
    text: Continuation
    parent: int


def search_beams(decoder: Decoder, state: State, start: Continuation) -> Continuation:
    """Return the best continuation. The state is left as it is after the prompt."""
    settings, count = start.settings, start.settings.num_beams
    if not decoder.takes_batches:
        raise InputError("num_beams needs a batch, and the model was exported for one sequence")
    logits = decoder.read(state, start.history)
    beams, finished, batch = [_Beam(0.0, start, 0)], list[_Beam](), None
    while True:
        going: list[_Beam] = []
        for rank, beam in enumerate(_successors(beams, logits)):
            if not beam.text.finish_reason:
                going.append(beam)
            elif rank < count:
                score = beam.score / len(beam.text.tokens) ** settings.length_penalty
                finished.append(beam._replace(score=score))
            if len(going) == count:
                break
        finished = sorted(finished, key=lambda beam: -beam.score)[:count]
        if not going or (len(finished) == count and not _may_beat(going[0], finished[-1])):
            return finished[0].text
        beams, parents = going, [beam.parent for beam in going]
        if len(beams[0].text.history) - 1 == decoder.switch:
            states = [decoder.joined([(batch or state, 0)]) for _ in beams]
            histories = (beam.text.history for beam in beams)
            logits = np.concatenate(list(map(decoder.read, states, histories)))
            batch = decoder.joined([(x, 0) for x in states])
            continue
        if batch is None or len(parents) != len(batch.lengths):
            batch = decoder.joined([(batch or state, parent) for parent in parents])
        else:
            decoder.reorder(batch, parents)
        logits = decoder.step(batch, [beam.text.history[-1:] for beam in beams])[:, 0]


def _successors(beams: Sequence[_Beam], logits: Array) -> Iterator[_Beam]:
    """Yield the beams that are one token longer, the best first. Enough of them do not end."""
    settings = beams[0].text.settings
    logprobs = np.stack([row - sampling.log_total(row) for row in logits])
    totals = np.stack([beam.score + _scores(beam.text, row) for beam, row in zip(beams, logprobs)])
    ranking = totals.ravel()
    sampling.likeliest(ranking)  # there must be one
    if settings.samples:  # Gumbel noise makes the highest a draw without replacement
        ranking = ranking + beams[0].text.random.gumbel(size=ranking.size)
    places = sampling.best(ranking, max(2, 1 + len(settings.eos_token_id)) * settings.num_beams)
    places = places[np.argsort(-totals.ravel()[places], kind="stable")]
    for place in places[np.isfinite(ranking[places])].tolist():
        parent, token = divmod(place, totals.shape[1])
        text = beams[parent].text.fork()
        text.append(token, float(logprobs[parent, token]))
        yield _Beam(float(totals[parent, token]), text, parent)


def _scores(text: Continuation, logprobs: Array) -> Array:
    settings, scores = text.settings, text.constrained(logprobs)
    if scores.max() == -np.inf:
        return scores
    if settings.samples:
        tokens, warmed = sampling.candidates(scores, settings, 1 + len(settings.eos_token_id))
        scores[:] = -np.inf
        scores[tokens] = warmed
    return scores - sampling.log_total(scores) if settings.renormalize_logits else scores


def _may_beat(going: _Beam, finished: _Beam) -> bool:
    settings = going.text.settings
    if settings.early_stopping is True:
        return False
    gains_by_length = settings.early_stopping == "never" and settings.length_penalty > 0
    length = going.text.room if gains_by_length else len(going.text.tokens)
    return bool(going.score / length**settings.length_penalty > finished.score)
