"""Whisper's first tokens, which tell it the language and the task."""

from collections.abc import Callable, Mapping
from typing import Any

from onnxc.errors import InputError
from onnxc.generation.settings import Settings
from onnxc.runtime.tensors import Array

_NAMES = """
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
    bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh,
    da danish, de german, el greek, en english, es spanish, et estonian, eu basque, fa persian,
    fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew,
    hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
    is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer,
    kn kannada, ko korean, la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian,
    lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi,
    ms malay, mt maltese, my myanmar, my burmese, ne nepali, nl dutch, nn nynorsk, no norwegian,
    oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian,
    sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona, so somali, sq albanian,
    sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai,
    tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese,
    yi yiddish, yo yoruba, yue cantonese, zh chinese, zh mandarin, ca valencian, nl flemish,
    ht haitian, lb letzeburgesch, ps pushto, pa panjabi, ro moldavian, ro moldovan, si sinhalese,
    es castilian
"""
_CODES = {name: code for code, name in (x.split(maxsplit=1) for x in _NAMES.strip().split(","))}
_MULTILINGUAL_VOCABULARY = 51865  # the models for English alone have one token fewer


def config_from(tokens: Mapping[str, int], vocabulary: int) -> dict[str, Any]:
    """Return what a generation config says of the special tokens, for a folder that has none."""
    single = {
        "decoder_start_token_id": "startoftranscript",
        "no_timestamps_token_id": "notimestamps",
    }

    def ids(names: Mapping[str, str]) -> dict[str, int]:
        return {key: tokens[f"<|{x}|>"] for key, x in names.items() if f"<|{x}|>" in tokens}

    return {
        **ids(single),
        "lang_to_id": ids({f"<|{code}|>": code for code in _CODES.values()}),
        "task_to_id": ids({task: task for task in ("transcribe", "translate")}),
        "is_multilingual": vocabulary >= _MULTILINGUAL_VOCABULARY,
    }


def forced_tokens(
    config: Mapping[str, Any], settings: Settings, first_logits: Callable[[], Array]
) -> list[int]:
    """Return what must follow a decoder's start token. For most models that is nothing.

    A language that nothing names is the likeliest one, by the logits after the start token.
    """
    forced = dict(config.get("forced_decoder_ids") or ())
    languages, tasks = config.get("lang_to_id"), config.get("task_to_id", {})
    last = [config[key] for key in ["no_timestamps_token_id"] if key in config]
    if not languages or not config.get("is_multilingual", True):
        refuse_language(settings)
        return last or [token for _, token in sorted(forced.items()) if token is not None]

    if settings.task is not None and settings.task not in tasks:
        raise InputError(f"task must be {' or '.join(tasks)}, got {settings.task!r}")
    # As in transformers, a language or a task that is given replaces all the folder's tokens.
    stated = [] if settings.language or settings.task else list(forced.values())
    task = next((x for x in stated if x in tasks.values()), tasks[settings.task or "transcribe"])
    if settings.language:
        stated = [_language(settings.language, languages)]
    language = next((x for x in stated if x in languages.values()), None)
    return [language or max(languages.values(), key=first_logits().__getitem__), task, *last]


def is_whisper(config: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in config


def refuse_language(settings: Settings) -> None:
    if settings.language or settings.task:
        raise InputError("language and task are for a multilingual Whisper, which this is not")


def _language(given: str, tokens: Mapping[str, int]) -> int:
    code = given.lower().removeprefix("<|").removesuffix("|>")
    if (token := f"<|{_CODES.get(code, code)}|>") not in tokens:
        known = ", ".join(name.strip("<|>") for name in tokens)
        raise InputError(f"the model does not know the language {given!r}: it has {known}")
    return tokens[token]
