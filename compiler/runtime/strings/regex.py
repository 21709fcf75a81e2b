"""ONNX's regular expressions are RE2's. This spells them for Python's `re`."""

import itertools
import re
import string
import sys
import unicodedata
from collections.abc import Callable
from functools import cache

_WORD = string.ascii_letters + string.digits + "_"
_PERL = {"d": string.digits, "s": "\t\n\f\r ", "w": _WORD}
_VISIBLE = string.ascii_letters + string.digits + string.punctuation
_POSIX = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "ascii": bytes(range(128)).decode(),
    "blank": "\t ",
    "cntrl": bytes([*range(32), 127]).decode(),
    "digit": string.digits,
    "graph": _VISIBLE,
    "lower": string.ascii_lowercase,
    "print": _VISIBLE + " ",
    "punct": string.punctuation,
    "space": string.whitespace,
    "upper": string.ascii_uppercase,
    "word": _WORD,
    "xdigit": string.hexdigits,
}
ESCAPE = r"\\[pPx]\{[^}]*\}|\\[pP].|\\."
QUOTATION = r"\\Q.*?(?:\\E|\Z)"
CLASS = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]"
_MEMBER = re.compile(rf"\[:\^?\w+:\]|{ESCAPE}|[\[&~|]", re.DOTALL)
_TOKEN = re.compile(
    rf"{QUOTATION}|{ESCAPE}|{CLASS}|\(\?P?<\w+>|\(\?[ims-]+\)|\(\??|[$)|]", re.DOTALL
)
_ANCHORS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z"}


def compile_re2(pattern: str) -> re.Pattern[str]:
    """No group captures. Raises ValueError for a pattern that cannot be read."""
    flags: list[list[str]] = [[]]  # for each open group, the flags that it has set midway

    def translate(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith(r"\Q"):
            return re.escape(token[2:].removesuffix(r"\E"))
        if token.startswith("\\"):
            return _ANCHORS.get(token) or (f"[{m}]" if (m := _member(token)) != token else token)
        if token.startswith("["):
            return "[" + _MEMBER.sub(lambda inner: _member(inner[0]), token[1:])
        if token == "$":
            return "$" if re.search(r"\(\?[is]*m", pattern[: match.start()]) else r"\Z"
        if token == "|":
            return ")" * len(flags[-1]) + "|" + "".join(flags[-1])
        if token == ")":
            return ")" * (1 + len(flags.pop())) if len(flags) > 1 else token
        if token.endswith(")"):  # RE2's flags hold until their group ends
            flags[-1].append(token[:-1] + ":")
            return flags[-1][-1]
        flags.append([])
        return token if token == "(?" else "(?:"

    try:
        return re.compile(_TOKEN.sub(translate, pattern) + ")" * len(flags[0]))
    except (re.error, OverflowError) as error:
        raise ValueError(f"cannot read the regular expression {pattern!r}: {error}") from None


def _member(token: str) -> str:
    """Return a class or an escape as it is written between brackets."""
    if token.startswith("[:"):
        name = token.strip("[:^]")
        if name not in _POSIX:
            raise ValueError(f"there is no character class {token}")
        return _listed(_POSIX[name], "^" in token)
    if len(token) == 1:
        return re.escape(token)
    letter, argument = token[1], token[2:].strip("{}")
    if letter.lower() in _PERL:
        return _listed(_PERL[letter.lower()], letter.isupper())
    if letter in "pP":
        return _category(argument.lstrip("^"), (letter == "P") != argument.startswith("^"))
    return f"\\U{int(argument, 16):08x}" if letter == "x" and argument else token


def _listed(characters: str, is_negated: bool) -> str:
    ranges = _ranges(lambda character: (character in characters) != is_negated, 128)
    return ranges + (r"\x80-\U0010ffff" if is_negated else "")


@cache
def _category(name: str, is_negated: bool) -> str:
    if not re.fullmatch("[CLMNPSZ][a-z]?", name):
        raise ValueError(rf"\p{{{name}}} is not one of Unicode's general categories")
    return _ranges(
        lambda c: unicodedata.category(c).startswith(name) != is_negated, sys.maxunicode + 1
    )


def _ranges(is_member: Callable[[str], bool], stop: int) -> str:
    groups = itertools.groupby(range(stop), lambda code: is_member(chr(code)))
    runs = (list(codes) for is_in, codes in groups if is_in)
    return "".join(f"\\U{run[0]:08x}-\\U{run[-1]:08x}" for run in runs)
