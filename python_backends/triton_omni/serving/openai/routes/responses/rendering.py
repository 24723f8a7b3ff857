"""Turns an answer into a response's events. An unstreamed response is the one that the last event holds."""

import itertools
import time
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from typing import Any

from triton_omni.api.result import Result, Update
from triton_omni.serving.openai.backend import Events
from triton_omni.serving.openai.routes.replies import extras
from triton_omni.serving.openai.routes.responses.output import Event, Item, Picture, Words
from triton_omni.serving.openai.routes.responses.reading import Asked
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.serving.openai.wire.thoughts import ThoughtSplitter


class Renderer:
    def __init__(self, asked: Asked) -> None:
        self._asked, self._request, self._created = asked, asked.call.request, int(time.time())
        self._numbers = itertools.count()
        self._splitter, self._token_splitter = ThoughtSplitter(self._request), ThoughtSplitter(self._request)
        self._past_thought = not self._request.think
        self._items: list[Item] = []
        self._words: dict[str, Words] = {}  # the one that is open, if any, by its type
        self._picture: Picture | None = None
        self._thought_type = "summary_text" if asked.summarises else "reasoning_text"

    async def reply(self, events: Events) -> dict[str, Any]:
        *_, last = [chunk async for chunk in self.chunks(events) if "response" in chunk]
        return dict(last["response"])

    async def chunks(self, events: Events) -> AsyncIterator[Event]:
        opening = self._begin()
        async for _, event in events:
            news = [*opening, *(self._end(event) if isinstance(event, Result) else self._follow(event))]
            for chunk in self._numbered(news) if news else [{}]:
                yield chunk

    def failure(self, error: ApiError) -> list[Event]:
        """OpenAI's SDKs raise only at an event that has `error`, though their own types leave that out."""
        details = error.body["error"]
        for words in self._words.values():  # no event closes it, as an SDK would try to parse the text
            words.settle("incomplete")
        if self._picture:
            self._picture.settle("failed")
        failed = self._response("failed", error={"code": "server_error", "message": details["message"]})
        return self._numbered(
            [{**details, **error.body, "type": "error"}, {"type": "response.failed", "response": failed}]
        )

    def _numbered(self, events: list[Event]) -> list[Event]:
        return [{**event, "sequence_number": next(self._numbers)} for event in events]

    def _begin(self) -> Iterator[Event]:
        for kind in "created", "in_progress":
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}
        if self._request.think and self._request.draws and not self._request.stop_after_transfer:
            yield from self._open_words(self._thought_type)  # or it would race the picture for first place

    def _follow(self, update: Update) -> Iterator[Event]:
        if update.event == "text":
            yield from self._say(self._splitter.add(update.text), self._without_thought(update.logprobs))
        elif update.event != "queued":
            yield from self._draw(update)

    def _end(self, result: Result) -> Iterator[Event]:
        yield from self._say(self._splitter.add("", final=True))
        status = "incomplete" if result.info["finish_reason"] == "length" else "completed"
        if not self._request.draws and status == "completed":
            yield from self._open_words("output_text")  # an empty answer is a message too
        yield from self._close_words(status)
        if self._request.modality == "image":
            yield from self._draw(result)
            status = "completed"  # the picture is whole, even if its thought is not
        more = {"usage": self._usage(result), **extras(self._asked.call, result)}
        if status == "incomplete":
            more["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{status}", "response": self._response(status, **more)}

    def _without_thought(self, logprobs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """One update can hold tokens from both sides of a thought's end."""
        for index, entry in enumerate(logprobs):
            if self._past_thought or "content" in self._token_splitter.add(entry["token"]):
                self._past_thought = True
                return list(logprobs[index:])
        return []

    def _say(self, said: dict[str, str], logprobs: Sequence[Any] = ()) -> Iterator[Event]:
        if "reasoning_content" in said:
            yield (yield from self._open_words(self._thought_type)).add(said["reasoning_content"])
        if "content" in said or logprobs:
            yield (yield from self._open_words("output_text")).add(said.get("content", ""), logprobs)

    def _open_words(self, kind: str) -> Generator[Event, None, Words]:
        if kind not in self._words:
            yield from self._close_words()
            self._words[kind] = Words(len(self._items), kind)
            self._items.append(self._words[kind])
            yield from self._words[kind].open()
        return self._words[kind]

    def _close_words(self, status: str = "completed") -> Iterator[Event]:
        if self._words:
            yield from self._words.popitem()[1].close(status)

    def _draw(self, event: Update | Result) -> Iterator[Event]:
        if self._picture is None:
            if self._request.interleaves:  # any other picture's thought can still grow
                yield from self._close_words()
            self._picture = Picture(len(self._items), self._request.output_format)
            self._items.append(self._picture)
            yield from self._picture.open()
        if isinstance(event, Result) or event.event == "image":
            yield from self._picture.finish(event)
            self._picture = None
        elif event.event == "preview":
            yield self._picture.preview(event)

    def _response(self, status: str, **more: Any) -> dict[str, Any]:
        asked, request = self._asked, self._request
        return {
            "id": f"resp_{asked.call.id}",
            "object": "response",
            "created_at": self._created,
            "model": asked.call.model.id,
            "status": status,
            "output": [item.body for item in self._items],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "instructions": asked.instructions,
            "text": {"format": asked.text_format},
            "tools": [{"type": "image_generation"}] if request.draws else [],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "max_output_tokens": request.max_tokens,
            **request.model_dump(include={"temperature", "top_p", "top_logprobs"}),
            **more,
        }

    def _usage(self, result: Result) -> dict[str, Any]:
        usage = result.info["usage"]
        given, made = usage["prompt_tokens"], usage["completion_tokens"]
        return {
            "input_tokens": given,
            "input_tokens_details": {"cached_tokens": result.info["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": usage.get("reasoning_tokens", 0)},
            "total_tokens": given + made,
        }
