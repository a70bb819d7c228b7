"""From a request to its generations, and from their progress to its reply."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from packmul._files.text.tokenizer import TooLongError
from packmul._lm.generation import Batch, Generation, Progress
from packmul._lm.loaded import Loaded
from packmul._lm.options import Options
from packmul._server import tool_calls
from packmul._server.choices import ChatChoice, Choice, Json, TextChoice
from packmul._server.errors import ApiError
from packmul._server.requests import ChatRequest, Request, TextRequest, parse
from packmul._server.worker import Ticket, Worker

_NOT_VARIABLES = {"messages", "tools", "continue_final_message"}


class Reply:
    def __init__(self, request: Request, model: str, choices: Mapping[Generation, Choice]) -> None:
        self.ticket = Ticket(list(choices), request.stream)
        self._request, self._choices = request, choices
        kind, prefix = "text_completion", "cmpl"
        if isinstance(request, ChatRequest):
            kind, prefix = "chat.completion" + ".chunk" * request.stream, "chatcmpl"
        id = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        steps: dict[Generation, list[Progress]] = {each: [] for each in self._choices}
        async for news in self._progress():
            for step in news:
                steps[step.generation].append(step)
        choices = [choice.render(steps[each], False) for each, choice in self._choices.items()]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[list[Json]]:
        """As many at a time as are ready."""
        with_usage = self._request.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})
        choices = [first for choice in self._choices.values() for first in choice.opening()]
        async for news in self._progress():
            choices += (self._choices[step.generation].render([step], True) for step in news)
            yield [head | {"choices": [choice]} for choice in choices]
            choices = []
        if with_usage:
            yield [head | {"choices": [], "usage": self._usage()}]

    async def _progress(self) -> AsyncIterator[list[Progress]]:
        left = len(self._choices)
        while left:
            news = await self.ticket.take()
            left -= sum(bool(step.finish_reason) for step in news)
            yield news

    def _usage(self) -> Json:
        one_for_each_prompt = self.ticket.generations[:: self._request.n]
        read = sum(len(each.prompt) for each in one_for_each_prompt)
        made = sum(len(each.tokens) for each in self._choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(e.reused for e in one_for_each_prompt)},
        }


class Service:
    """`chat` and `complete` tokenize, so they are for other threads than the event loop's."""

    def __init__(
        self, model: Loaded, name: str, options: Mapping[str, Any], batch: Batch, places: int
    ) -> None:
        self.name, self.context, self.worker = name, batch.context, Worker(batch, places)
        self._model, self._tokenizer = model, model.need_tokenizer("serving")
        self._defaults = {"temperature": 1, "max_new_tokens": batch.context, **options}

    def complete(self, body: bytes) -> Reply:
        request = parse(TextRequest, body)
        prompts, choices = request.prompts(), dict[Generation, Choice]()
        self._check_count(request, len(prompts))
        for prompt in prompts:
            is_ids = isinstance(prompt, list) and all(type(id) is int for id in prompt)
            if not (is_ids or isinstance(prompt, str)):
                raise ApiError(400, "prompt must be text, token ids, or a list of either", "prompt")
            decode = self._tokenizer.decode_after_text
            for generation in self._begin(request, "prompt", prompt, request.logprobs, {}, decode):
                offset = 0 if is_ids else len(prompt)
                choices[generation] = TextChoice(len(choices), self._tokenizer.bytes_of, offset)
        return Reply(request, self.name, choices)

    def chat(self, body: bytes) -> Reply:
        request = parse(ChatRequest, body)
        self._check_count(request, 1)
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if taken := _NOT_VARIABLES & request.chat_template_kwargs.keys():
            message = f"chat_template_kwargs can't have {min(taken)}"
            raise ApiError(400, message, "chat_template_kwargs")
        variables = request.chat_template_kwargs
        decode: Callable[[list[int]], str] = self._tokenizer.decode
        if tools := request.offered_tools():
            if not tool_calls.is_understood(self._tokenizer.tool_template_source):
                message = f"tools need a chat template that asks for JSON in {tool_calls.OPEN} tags"
                raise ApiError(400, message, "tools", "unsupported_parameter")
            variables = variables | {"tools": tools}
            decode = self._tokenizer.decoder_that_shows([tool_calls.OPEN, tool_calls.CLOSE])
        messages = [message.for_template() for message in request.messages]
        alternatives = request.top_logprobs if request.logprobs else None
        generations = self._begin(request, "messages", messages, alternatives, variables, decode)
        choices, bytes_of = {}, self._tokenizer.bytes_of
        for i, generation in enumerate(generations):
            finder = (
                tool_calls.CallFinder(decode(generation.prompt[-4:].tolist())) if tools else None
            )
            choices[generation] = ChatChoice(i, bytes_of, finder, request.parallel_tool_calls)
        return Reply(request, self.name, choices)

    def _check_count(self, request: Request, prompts: int) -> None:
        if (count := request.n * prompts) > (most := self.worker.places):
            name = "n" if request.n > 1 else "prompt"
            raise ApiError(
                400, f"{name} asks for {count} completions, and the most is {most}", name
            )

    def _begin(
        self,
        request: Request,
        field: str,
        prompt: Any,
        alternatives: int | None,
        variables: Mapping[str, Any],
        decode: Callable[[list[int]], str],
    ) -> Sequence[Generation]:
        try:
            ids = self._model.encode(prompt, self.context, variables=variables)
        except (ValueError, TypeError) as error:
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise ApiError(400, f"{field}: {error}", field, code) from None
        given = self._defaults | request.options()
        given["max_new_tokens"] = min(given["max_new_tokens"], self.context)
        seeds = [
            None if request.seed is None else (request.seed + i) % 2**64 for i in range(request.n)
        ]
        try:
            options = [Options.given(given | {"seed": seed}) for seed in seeds]
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        return [self._model.begin(ids, each, decode, alternatives) for each in options]
