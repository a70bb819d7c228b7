"""Rendering a model's chat template, which is not trusted, as Transformers would."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], where: object) -> None:
        self._name = f"{where}: the model's chat template"
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        names = {
            "raise_exception": _refuse,
            "strftime_now": lambda format: datetime.datetime.now().strftime(format),
            **{"tools": None, "documents": None, "add_generation_prompt": True},
            **special_tokens,
        }
        try:
            self._template = environment.from_string(source, names)
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(f"{self._name} is not valid: {error}") from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        most_characters: int,
        variables: Mapping[str, Any] = {},
    ) -> str:
        """It stops early once it is past `most_characters`."""
        pieces, length = [], 0
        try:
            for piece in self._template.generate(variables, messages=messages):
                pieces.append(piece)
                if (length := length + len(piece)) > most_characters:
                    break
        except Exception as error:  # a template can raise whatever Python can
            raise ValueError(f"{self._name} failed: {error}") from None
        return "".join(pieces)
