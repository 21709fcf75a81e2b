"""Chat templates, in the dialect of Jinja that transformers gives them, and in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxc.errors import InputError, ModelError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        helpers: dict[str, Callable[[str], str]] = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateError as error:
            raise ModelError(f"cannot read the chat template: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Return the text that the assistant's answer continues."""
        if not all("role" in message for message in messages):
            raise InputError("a chat message is like {'role': 'user', 'content': 'Hello'}")
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the chat template fails on these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text, which only training needs to know."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
