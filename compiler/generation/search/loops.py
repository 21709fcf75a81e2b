"""Generation with one hypothesis for each prompt: alone, with guesses, or in a batch."""

from collections import deque
from collections.abc import Iterator, Sequence

from onnxc.generation.programs.decoder import Decoder, State
from onnxc.generation.search.continuation import Continuation, Piece


def extend(decoder: Decoder, state: State, text: Continuation) -> Iterator[Piece]:
    """Yield each new token. At every yield, the state has seen a beginning of the history.

    Guesses go through the decoder with the last token. Each choice is still made from its own
    logits, and those after a wrong guess are dropped, so that guessing only saves calls.
    """
    may_guess = bool(text.settings.prompt_lookup_num_tokens) and decoder.can_verify
    while not text.finish_reason:
        guesses = text.guesses()[: decoder.chunk - 1] if may_guess else []
        if len(text.history) <= decoder.switch < len(text.history) + len(guesses):
            guesses = []
        logits = decoder.read(state, text.history + guesses, keep=len(guesses) + 1)
        for row, guess in zip(logits, [*guesses, None]):
            state.lengths = [len(text.history)]
            yield (piece := text.take(row))
            if piece.token != guess or text.finish_reason:
                break


def extend_together(decoder: Decoder, jobs: Sequence[tuple[State, Continuation]]) -> None:
    """Read each prompt alone, which needs no padding, and then continue them in batches."""
    batches: list[list[tuple[State, Continuation]]] = []
    for state, text in jobs:
        text.take(decoder.read(state, text.history)[0])
        if not text.finish_reason:
            batch = next((x for x in batches if decoder.can_join(x[0][0], state)), None)
            if batch is None:
                batches.append(batch := [])
            batch.append((state, text))
    for batch in batches:
        together = decoder.joined([(state, 0) for state, _ in batch])
        for state, _ in batch:
            state.tensors.clear()
        _extend_batch(decoder, together, [text for _, text in batch])


def _extend_batch(decoder: Decoder, state: State, texts: list[Continuation]) -> None:
    while max(state.lengths) != decoder.switch:
        logits = decoder.step(state, [text.history[-1:] for text in texts])
        for text, [row] in zip(texts, logits):
            text.take(row)
        going = [n for n, text in enumerate(texts) if not text.finish_reason]
        if not going:
            return
        if len(going) < len(texts):
            state, texts = decoder.joined([(state, n) for n in going]), [texts[n] for n in going]
    for n, text in enumerate(texts):  # the longest would take the others over the switch
        deque(extend(decoder, decoder.joined([(state, n)]), text), maxlen=0)
