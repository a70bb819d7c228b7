"""What a request may say. A field that is neither implemented nor harmless is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import Field

from packmul._server.errors import ApiError

MOST_ALTERNATIVES = 20
MOST_STOPS = 16
LONGEST_STOP = 256

# These change no answer.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
# These are not implemented, but clients often send them with a value that changes nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
}

_Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
_Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
_Share = Annotated[float, Field(ge=0, le=1)]


class _Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Fields):
    include_usage: bool | None = None


class Request(_Fields):
    usual_length: ClassVar[int | None] = None

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[_Stop] | None = Field(None, max_length=MOST_STOPS, fail_fast=True)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0)
    top_p: _Share | None = None
    # Beyond OpenAI's, as other local servers have them.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: _Share | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    ignore_eos: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return list(filter(None, [stop])) if isinstance(stop, str) else stop

    def options(self) -> dict[str, Any]:
        """Those of `LanguageModel` that it gives."""
        names = (
            "stop",
            "seed",
            "temperature",
            "top_p",
            "min_p",
            "repetition_penalty",
            "ignore_eos",
        )
        options = {name: getattr(self, name) for name in names}
        options["top_k"] = self.top_k and max(self.top_k, 0)
        options["max_new_tokens"] = (
            self.max_completion_tokens or self.max_tokens or self.usual_length
        )
        return {name: value for name, value in options.items() if value is not None}


class TextRequest(Request):
    usual_length = 16

    prompt: Any
    logprobs: _Alternatives | None = None

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return list(self.prompt) if several else [self.prompt]


class _Part(_Fields):
    type: Literal["text"]
    text: str


class _Called(_Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(_Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called

    def for_template(self) -> dict[str, Any]:
        """Templates take the arguments as an object. One that is no JSON stays as it was made."""
        call = self.model_dump(exclude_none=True)
        try:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        except (TypeError, ValueError, RecursionError):
            call["function"]["arguments"] = self.function.arguments
        return call


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | None = Field(None, fail_fast=True)
    name: str | None = None
    tool_calls: list[_Call] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    # Clients send back whatever came with an answer, so only those that would matter are refused.
    function_call: None = None
    audio: None = None
    prefix: Literal[False] | None = None
    partial: Literal[False] | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _in_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list | None):
            raise ValueError("it must be text, or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @pydantic.model_validator(mode="after")
    def _says_something(self) -> "_Message":
        if self.content is None and not self.tool_calls:
            raise ValueError("it needs content or tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls", "prefix", "partial"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = "".join(part.text for part in self.content or ())
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


class ChatRequest(Request):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    # As they came, since the order of their keys is in the prompt.
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def offered_tools(self) -> list[dict[str, Any]]:
        if self.tool_choice not in ("auto", "none"):
            raise not_implemented("tool_choice", self.tool_choice)
        for i, tool in enumerate(self.tools):
            function = tool.get("function")
            if tool.get("type") != "function":
                raise not_implemented(f"tools[{i}].type", tool.get("type"))
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ApiError(400, f"tools[{i}].function must be an object with a name", "tools")
            if function.get("strict"):
                raise not_implemented(f"tools[{i}].function.strict", True)
        return self.tools if self.tool_choice == "auto" else []


def not_implemented(name: str, value: Any) -> ApiError:
    message = f"{name:.100} = {value!r:.100} is not implemented"
    return ApiError(400, message, name[:100], "unsupported_parameter")


_Kind = TypeVar("_Kind", bound=Request)


def parse(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    given = {k: v for k, v in given.items() if v is not None and k not in _IGNORED}
    for name, value in given.items():
        if name not in kind.model_fields and value not in _NEUTRAL.get(name, ()):
            raise not_implemented(name, value)
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        name = "".join(steps).removeprefix(".")
        seen = "" if first["type"] == "missing" else f" (given {first['input']!r:.100})"
        rule = "it must be an object" if first["type"] == "model_type" else first["msg"]
        raise ApiError(400, f"{name}: {rule.removeprefix('Value error, ')}{seen}", name) from None
