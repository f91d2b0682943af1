"""Replies go to standard output, and all else to standard error. Nothing shown can drive the terminal."""

import click

from forge.chat.events import ChatEvent, Done, Planned, Reasoning, SpecialistEvent, Text, ThinkingEvent
from forge.core.text import one_line, printable
from forge.store.chats import ChatMessage

_MARKS = {"stopped": "stopped", "cut": "cut at the length limit", "failed": "failed"}


def say(text: str, *, aside: bool = False, end: str = "\n") -> None:
    text = printable(text.replace("\r", "")) + end
    click.echo(click.style(text, dim=True) if aside else text, nl=False, err=aside)


def footer(reply: ChatMessage) -> str:
    parts = [_MARKS.get(reply.status), reply.model]
    if (usage := reply.usage) and usage.output_tokens is not None:
        parts.append(f"{usage.input_tokens:,} in, {usage.output_tokens:,} out")
        parts.append(f"{usage.tokens_per_second or 0:,.1f} tokens/s")
    error = f"\nerror: {reply.error.code}: {one_line(reply.error.message, 2000)}" if reply.error else ""
    return f"[{'; '.join(filter(None, parts))}]{error}"


class ReplyView:
    def __init__(self) -> None:
        self._open_line: bool | None = None
        """Whether the unfinished line is an aside; None if there is none."""
        self._titles: list[str] = []

    def show(self, event: ChatEvent) -> None:
        match event:
            case Text():
                self._stream(event.text, aside=False)
            case Reasoning() | ThinkingEvent():
                self._stream(event.text, aside=True)
            case Planned(plan) if not self._titles:
                self._titles = [one_line(step["title"]) for step in plan["steps"]]
                self._note(f"Plan: {one_line(plan['title'])}")
                for step, title in zip(plan["steps"], self._titles, strict=True):
                    self._note(f"  {step['number']}. {title} ({step['specialist']})")
            case SpecialistEvent(work):
                self._note(f"Step {work.number}, {work.specialist}: {work.status}")
            case Done(message):
                self._note(footer(message))

    def _stream(self, text: str, *, aside: bool) -> None:
        if self._open_line != aside:
            self._end_line()
        say(text, aside=aside, end="")
        self._open_line = None if text.endswith("\n") else aside

    def _note(self, text: str) -> None:
        self._end_line()
        say(text, aside=True)

    def _end_line(self) -> None:
        if self._open_line is not None:
            say("", aside=self._open_line)
            self._open_line = None
