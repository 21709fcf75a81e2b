"""Each setting, against its definition over ONNX Runtime's log-probabilities."""

import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import onnxc
from onnxc.generation.folder import Description
from onnxc.generation.search import sampling
from onnxc.generation.search.continuation import Continuation
from onnxc.generation.settings import Settings
from onnxc.generation.text import Tokenizer

from support.generators import CONTEXT, END, START, VOCABULARY, prompt_of, tokenizer

PROMPT = prompt_of(6)


def only(*tokens):
    return {"suppress_tokens": [token for token in range(VOCABULARY) if token not in tokens]}


def test_lengths_and_ends(generator):
    free = generator.generate(PROMPT, max_new_tokens=8)
    assert (len(free.tokens), free.finish_reason) == (8, "length")
    assert generator.generate(PROMPT, max_length=9).tokens == free.tokens[:3]
    ended = generator.generate(PROMPT, eos_token_id=[END, free.tokens[2]])
    assert (ended.tokens, ended.finish_reason) == (free.tokens[:3], "stop")
    for least in {"min_new_tokens": 3}, {"min_length": 9}:
        assert (
            generator.generate(PROMPT, **least, **only(END, 7), max_new_tokens=3).tokens == [7] * 3
        )
    assert generator.generate(PROMPT, min_new_tokens=2, eos_token_id=free.tokens[2]) == ended
    early = generator.generate(PROMPT, min_length=30, min_new_tokens=0, eos_token_id=free.tokens[2])
    assert early == ended
    full = generator.generate(prompt_of(CONTEXT - 2), max_new_tokens=9, eos_token_id=None)
    assert (len(full.tokens), full.finish_reason) == (2, "length")


def test_forced_and_banned_tokens(generator):
    first, second, _ = generator.generate(PROMPT, max_new_tokens=3).tokens
    assert generator.generate(PROMPT, max_new_tokens=1, begin_suppress_tokens=[first]).tokens != [
        first
    ]
    assert (
        generator.generate(PROMPT, max_new_tokens=2, begin_suppress_tokens=[second]).tokens[1]
        == second
    )
    tokens = generator.generate(PROMPT, max_new_tokens=2, bad_words_ids=[[first, second]]).tokens
    assert tokens[0] == first and tokens[1] != second
    forced = generator.generate(
        [3], max_new_tokens=3, forced_bos_token_id=9, forced_eos_token_id=END
    )
    assert forced.tokens[::2] == [9, END]


def test_repetition_penalty(generator, oracle):
    prompt = prompt_of(300)
    result = generator.generate(prompt, max_new_tokens=12, repetition_penalty=1.5)
    assert result.tokens != generator.generate(prompt, max_new_tokens=12).tokens
    history = prompt[:]
    for token in result.tokens:
        logits = oracle.logits(history)[-1]
        for seen in set(history):
            logits[seen] *= 1.5 if logits[seen] < 0 else 1 / 1.5
        assert token == logits.argmax()
        history.append(token)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_ngram_repeats_until_nothing_is_left(generator, size):
    tokens = [1]
    with pytest.raises(onnxc.InputError, match="forbid every token"):
        for piece in generator.stream([1], no_repeat_ngram_size=size, **only(1, 2, 3)):
            tokens.append(piece.token)
    grams = [tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)]
    assert len(set(grams)) == len(grams)
    assert {(*grams[-1][1:], token) for token in (1, 2, 3)} <= set(grams)


def test_stop_strings_end_the_text_with_the_token_that_completes_one(generator):
    schema = {"const": "ab, é! and on"}
    result = generator.generate(PROMPT, json_schema=schema, stop_strings=["zz", "b, é"])
    assert (result.text, result.finish_reason) == ('"ab, é', "stop")


@pytest.mark.parametrize(
    ("prompt", "text", "stop", "kept"),
    [("a", "😊\n a", "\n", "😊\n"), ("\n", "😊 a", "\n", "😊 a"), ("a龘", "龖 a", "龘龖", "龖")],
)
def test_stop_strings_where_characters_fall_back_to_bytes(prompt, text, stop, kept):
    contents = tokenizer() | {"pre_tokenizer": None, "added_tokens": []}
    contents["model"] |= {"vocab": {f"<0x{n:02X}>": n for n in range(256)}, "byte_fallback": True}
    contents["decoder"] = {"type": "ByteFallback"}
    words = Tokenizer(Description(json.dumps(contents), None, {}, {}, None))
    tokens = list(text.encode())
    going = Continuation(
        [*prompt.encode()], len(tokens), Settings(stop_strings=[stop]), words, None
    )
    while not going.finish_reason:
        going.append(tokens[len(going.tokens)], 0.0)
    assert going.result().text == kept


def test_a_schema_after_a_forced_token_and_with_metaspace(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True}
    contents = tokenizer() | {"pre_tokenizer": spaces, "decoder": spaces}
    contents["model"]["vocab"]["▁"] = contents["model"]["vocab"].pop("Ġ")
    (tmp_path / "tokenizer.json").write_text(json.dumps(contents), "utf-8-sig")
    settings = {"json_schema": {"const": "a b"}, "forced_bos_token_id": START}
    assert onnxc.Generator(tmp_path).generate([1], **settings).text == '"a b"'


def test_a_folder_may_turn_settings_off_with_minus_one():
    stated = {"length_penalty": -1.0, "top_k": -1, "bos_token_id": -1, "pad_token_id": [1, 2]}
    settings = Settings.of(stated, {})
    assert (settings.length_penalty, settings.top_k, settings.bos_token_id) == (-1, 0, None)


def test_json_schema(generator):
    fields = {
        "kind": {"enum": ["cat", "dog"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 9},
    }
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    for settings in {}, {"do_sample": True, "seed": 1}, {"num_beams": 2}:
        result = generator.generate(PROMPT, json_schema=schema, **settings)
        pet = json.loads(result.text)
        assert (pet["kind"] in ("cat", "dog"), pet["age"] in range(10)) == (True, True)
        assert result.tokens[-1] == END
    ends = {"eos_token_id": [END, START], "suppress_tokens": [END]}
    assert generator.generate(PROMPT, json_schema={"const": 1}, **ends).tokens == [ord("1"), START]


def shaped(probabilities, temperature=1.0, top_k=50, top_p=1.0, min_p=0.0):
    """Return the distribution that sampling is defined to draw from."""
    weights = probabilities ** (1 / temperature)
    order = np.argsort(-weights)[: top_k or None]
    shares = weights[order] / weights[order].sum()
    count = next(n for n in range(1, len(order) + 1) if shares[:n].sum() >= top_p - 1e-12)
    kept = [token for token in order[:count] if weights[token] >= min_p * weights.max()]
    return dict(zip(kept, weights[kept] / weights[kept].sum()))


def assert_drawn_from(draws, expected):
    counts, total = Counter(draws), len(draws)
    assert counts.keys() <= expected.keys()
    for token, share in expected.items():
        assert abs(counts[token] - share * total) <= 4.5 * (share * (1 - share) * total) ** 0.5 + 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5, "top_k": 0},
        {"temperature": 3.0, "top_k": 4},
        {"temperature": 2.0, "top_p": 0.6},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 4.0, "top_k": 9, "top_p": 0.8, "min_p": 0.4},
    ],
    ids=str,
)
def test_sampling_has_its_distribution(oracle, settings):
    logprobs, random = oracle.logprobs(PROMPT)[-1], np.random.default_rng(0)
    chosen = Settings(do_sample=True, **settings)
    draws = [sampling.drawn(logprobs.astype(np.float32), chosen, random) for _ in range(3000)]
    assert_drawn_from(draws, shaped(np.exp(logprobs), **settings))


def test_a_seed_decides_the_draws(generator, oracle):
    def tokens(seed, count):
        settings = {"do_sample": True, "temperature": 3.0, "top_k": 4, "max_new_tokens": count}
        return generator.generate(PROMPT, seed=seed, **settings).tokens

    assert tokens(1, 20) == tokens(1, 20) != tokens(2, 20)
    assert tokens(None, 30) != tokens(None, 30)
    expected = shaped(np.exp(oracle.logprobs(PROMPT)[-1]), temperature=3.0, top_k=4)
    assert_drawn_from([tokens(seed, 1)[0] for seed in range(400)], expected)


@pytest.mark.parametrize("penalty", [-1.0, 0.0, 1.0, 3.0])
def test_enough_beams_find_the_best_sequence(generator, oracle, penalty):
    def score(tokens):
        rows = oracle.logprobs([*PROMPT, *tokens])[len(PROMPT) - 1 : -1]
        return rows[range(len(tokens)), tokens].sum() / len(tokens) ** penalty

    ended = [(*x, END) for n in range(4) for x in itertools.product([1, 2], repeat=n)]
    best = max([*ended, *itertools.product([1, 2], repeat=4)], key=score)
    settings = {"length_penalty": penalty, "early_stopping": "never", "max_new_tokens": 4}
    result = generator.generate(PROMPT, num_beams=24, **settings, **only(1, 2, END))
    assert tuple(result.tokens) == best


def test_sampled_beams_follow_their_seed(generator):
    settings = {"num_beams": 3, "do_sample": True, "temperature": 5.0, "max_new_tokens": 6}
    first, again, other = (generator.generate(PROMPT, seed=n, **settings) for n in (1, 1, 2))
    assert first.tokens == again.tokens != other.tokens


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "seed": 3}], ids=["greedy", "drawn"])
def test_prompt_lookup_saves_calls_and_changes_nothing(generator, fed, settings):
    settings = {**settings, **only(1, 2), "max_new_tokens": 60}
    plain = generator.generate([1, 2, 2, 1], **settings)
    fed.clear()
    guessed = generator.generate([1, 2, 2, 1], prompt_lookup_num_tokens=4, **settings)
    assert guessed.tokens == plain.tokens and len(fed) < 50
    np.testing.assert_allclose(guessed.logprobs, plain.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "settings", "complaint"),
    [
        ("a", {"max_new_token": 3}, "no setting 'max_new_token': did you mean max_new_tokens"),
        ("a", {"top_p": 1.5}, "top_p must be a number from 0 to 1, got 1.5"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens must be an integer from 1 up"),
        ("a", {"stop_strings": ""}, "stop_strings must be text"),
        ("abc", {"max_length": 3}, "3 tokens, and max_length is 3"),
        ("a" * CONTEXT, {}, f"the model's context is {CONTEXT}"),
        ("a", {"language": "en"}, "multilingual Whisper"),
        ("a", {"json_schema": {"type": "fish"}}, "json_schema.*fish"),
        ("a", {"json_schema": "{"}, "json_schema"),
        ("a", {"inputs": {"x": 1}}, "for an encoder"),
        ("a", {"num_beams": 2}, "num_beams=1"),
        ("", {}, "the prompt is empty"),
        ("\ud800", {}, "not valid text"),
        ([1, VOCABULARY], {}, f"no token {VOCABULARY}"),
        ([-1], {}, "no token -1"),
        (["a", "b"], {}, "a prompt is text"),
        ([{"content": "a"}], {}, "a chat message is like"),
    ],
    ids=lambda x: ascii(x)[:24],
)
def test_a_mistake_is_named_before_anything_streams(generator, prompt, settings, complaint):
    with pytest.raises(onnxc.InputError, match=complaint):
        generator.stream(prompt, **settings)
