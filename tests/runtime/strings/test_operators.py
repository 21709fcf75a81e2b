"""The native operators on strings, against ONNX Runtime."""

import sys

import numpy as np
import pytest

import onnxc
from onnxc.runtime.strings.operators import MurmurHash3, StringNormalizer, Tokenizer

from support.models import assert_same, reference
from support.single_node import node_model

LETTERS = list("aaabbbcA_1 \n.,éÉ中😀")
RANDOM = np.random.default_rng(0)
TEXTS = np.array(["".join(RANDOM.choice(LETTERS, n % 40)) for n in range(120)], object)


def expected(op_type, x, **attributes):
    return reference(*node_model(op_type, [x], **attributes))


def compare_tokens(x, tokenexp="", separators=(), mark=0, mincharnum=1):
    settings = {"mark": mark, "mincharnum": mincharnum, "pad_value": "a long padding"}
    given = {"tokenexp": tokenexp} if tokenexp else {"separators": separators}
    ours = Tokenizer(**settings, separators=list(separators), tokenexp=tokenexp)(x)
    assert_same([ours], expected("com.microsoft.Tokenizer", x, **settings, **given))


@pytest.mark.parametrize(
    "pattern",
    [
        ".",
        ".+",
        "(?s).{3}",
        r"\b\w\w+\b",
        r"\B\w",
        r"\S+",
        r"[^\W\d]{2,3}",
        "a|ab|abc|b+?",
        "(a*)*b?",
        "(a|b)*a(a|b){2}",
        "(?i)aé?|(?-i:B)",
        "(?m)^.|.$",
        r"^..|\w+\z",
        r"[^\x{80}-\x{4e2d}]|\x2c+|\056",
        r"(?P<x>[[:punct:]])\Q.\E*",
        "é{2,}|中{|a{,2}",
    ],
)
def test_tokens_are_the_longest_matches(pattern):
    compare_tokens(TEXTS, pattern)
    compare_tokens(TEXTS.reshape(40, 3), pattern, mark=1, mincharnum=1 + (pattern != "."))


def test_random_patterns():
    random = np.random.default_rng(1)

    def pattern(depth):
        if not depth:
            return random.choice(["a", "b", "[ab]", r"\w", "[^a]", ".", "é", r"\b", "^", "$"])
        form = random.choice(["{}{}", "{}{}", "({}|{})", "({}){}"])
        count = random.choice(["*", "+", "?", "{2}", "{1,3}"])
        return form.format(pattern(depth - 1), count if form == "({}){}" else pattern(depth - 1))

    for _ in range(40):
        compare_tokens(TEXTS[:40], pattern(3))


@pytest.mark.parametrize("separators", [[""], [" "], ["\n", "[.,]+", "a|ab"], ["^a", "é"]])
def test_separators(separators):
    compare_tokens(TEXTS, separators=separators)
    compare_tokens(TEXTS, separators=separators, mark=1, mincharnum=1 + (separators != [""]))


def test_no_tokens_means_no_marks():
    compare_tokens(np.array(["", "--"], object), "a", mark=1)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", "never closed"),
        ("a)", "never opened"),
        ("[a", "unterminated"),
        ("*a", "nothing for"),
        ("a(?=b)", "nothing for"),
        ("a{3,2}", "wrong way round"),
        ("((a{999}){999}){999}", "repeats too much"),
        ("(" * 5000, "recursion"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_patterns(pattern, message):
    with pytest.raises(ValueError, match=f"cannot read the regular expression.*{message}"):
        Tokenizer(0, 1, "", [], pattern)


def test_a_pattern_without_an_automaton_still_runs():
    texts = np.array(["ab ac cb", "b"], object)
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": r"\w(?=b)"}
    model, feed = node_model("com.microsoft.Tokenizer", [texts], **settings)
    assert onnxc.compile(model).run(None, feed)[0].tolist() == [["a", "c"], ["#", "#"]]


@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
@pytest.mark.parametrize("name", ["C", "C.UTF-8"])
def test_case_follows_the_locale(action, name):
    if name != "C" and sys.platform != "linux":
        pytest.skip("needs glibc's locales")
    x = np.array([["ÉTÉ", "Été", "the", "THE", "Straße ΟΔΟΣ İı ǅ ᾀ Ⱥ ɐ 𐐀𐐨", ""]], object)
    for is_case_sensitive, stopwords in (0, ["éTÉ", "The"]), (1, ["the"]), (0, x[0].tolist()):
        settings = {"is_case_sensitive": is_case_sensitive, "stopwords": stopwords, "locale": name}
        ours = StringNormalizer(action, **settings)(x)
        assert_same([ours], expected("StringNormalizer", x, case_change_action=action, **settings))


def test_murmur_hash():
    assert_same([MurmurHash3(-5)(TEXTS)], expected("com.microsoft.MurmurHash3", TEXTS, seed=-5))
