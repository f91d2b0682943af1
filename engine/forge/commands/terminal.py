"""The chat in a terminal: its input, its slash commands and its display.

Replies go to standard output, and all else to standard error. Nothing shown can drive the terminal.
"""

import asyncio
import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import click

from forge.api import LoopThread
from forge.call.scope import CallScope
from forge.chat.events import (
    ChatEvent,
    Done,
    Planned,
    Reasoning,
    Restarted,
    SpecialistEvent,
    Text,
    ThinkingEvent,
)
from forge.chat.turn import Turn
from forge.commands.frame import Terminated
from forge.core.errors import Problem, SetupError, UsageError, suggest
from forge.core.text import one_line, printable
from forge.pipeline.config import Config, check_served
from forge.serve.catalogue import choices
from forge.store.chat_records import ChatChange, ChatMessage, Fact, Prompt, Status
from forge.store.chats import ChatStore, Conflict, NotFound

_FACT = re.compile(r"(?P<key>[^=]+)=(?P<value>.+?)(?:\s+@(?P<confidence>\d*\.?\d+))?", re.DOTALL)
_MARKS = {
    "stopped": "stopped",
    "cut": "cut at the length limit",
    "failed": "failed",
    "replying": "still being written, in another window",
    "interrupted": "interrupted: forge ended before the reply did",
}


def talk(state: ChatState) -> bool:
    """Whether all went well. A person can try again; piped input ends at a mistake or an interrupt."""
    if not sys.stdin.isatty():
        while (line := _read(prompted=False)) is not None:
            if not _take(state, line):
                return False
        return True
    with suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` line editing.
    _say("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.", aside=True)
    while True:
        try:
            if (line := _read(prompted=True)) is None:
                return True
            _take(state, line)
        except (UsageError, SetupError) as error:
            _say(f"error: {error}", aside=True)
        except Terminated:
            raise
        except KeyboardInterrupt:
            _say("", aside=True)


def _take(state: ChatState, line: str) -> bool:
    if line.startswith("/") and not line.startswith("//"):
        return _run_command(state, line) in (None, "complete")
    return not line.strip() or state.send(line.removeprefix("/")) == "complete"


def _read(*, prompted: bool) -> str | None:
    """None at the end. A line that ends in a backslash goes on."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            if prompted and not sys.stdout.isatty():
                _say("> ", aside=True, end="")
            prompt = ("… " if lines else "> ") if prompted and sys.stdout.isatty() else ""
            lines.append(input(prompt).removesuffix("\r"))
            lines[-1].encode()
    except EOFError:
        if not lines:
            return None
    except UnicodeError:
        raise UsageError("the input is not UTF-8 text") from None
    text = "\n".join([*(line[:-1] for line in lines[:-1]), lines[-1]])
    return None if text.strip() in ("/quit", "/exit") else text


class ChatState:
    """The open chat and the user's picks."""

    def __init__(
        self,
        config: Config,
        scope: CallScope,
        thread: LoopThread,
        model: str | None,
        preset: str | None,
        agent: bool,
    ) -> None:
        self.config, self.scope, self.thread = config, scope, thread
        self.model, self.preset, self.agent = model, preset, agent
        self.store = ChatStore(config.store_folder)
        self.chat: int | None = None
        """None until a new chat has its first message."""
        self.unsent: str | None = None
        """The last message, if it was not taken."""

    def send(self, content: str, replaces: int | None = None) -> Status:
        """Shows the reply as it comes. An interrupt stops it, and is raised again once it is kept."""
        self.unsent = content if replaces is None else None
        events, view = SimpleQueue[ChatEvent | None](), _ReplyView()
        prompt = Prompt(content, self.model, self.preset, self.agent, replaces)
        turn = Turn(self.config, self.scope, self.chat, prompt, events.put)

        async def start() -> asyncio.Task[None]:
            task = asyncio.create_task(turn.run())
            task.add_done_callback(lambda _: events.put(None))
            return task

        async def stop() -> None:
            replying.cancel()
            await asyncio.wait([replying])

        replying = self.thread.wait(start())
        try:
            for event in iter(events.get, None):
                view.show(event)
        finally:
            self.thread.wait(stop())
            while not events.empty() and (late := events.get()):
                view.show(late)
            self.chat = turn.chat
            refusal = None if replying.cancelled() else replying.exception()
            self.unsent = content if refusal and replaces is None else None
        if isinstance(refusal, NotFound):
            self.chat, self.unsent = None, content
            raise UsageError(
                "this chat was deleted in another window. /retry sends your message in a new one."
            )
        if refusal:
            raise refusal
        return turn.reply.status

    def last_question(self) -> ChatMessage:
        messages = self.store.messages(self.chat) if self.chat else []
        if not (questions := [each for each in messages if each.role == "user"]):
            raise UsageError("this chat has no messages yet")
        return questions[-1]

    def keep_picks(self) -> None:
        if self.chat:
            with suppress(NotFound):  # The next message says so.
                self.store.change(
                    self.chat, ChatChange(model=self.model, preset=self.preset, agent=self.agent)
                )


def _run_command(state: ChatState, line: str) -> Status | None:
    """The status of the reply, if the command asks for one."""
    name, _, argument = line[1:].strip().partition(" ")
    if name not in _COMMANDS:
        hint = f"{suggest(name, _COMMANDS, 'commands')} // starts a message with a slash."
        raise UsageError(Problem(f"unknown command '/{one_line(name, 40)}'", hint=hint))
    picks = state.model, state.preset, state.agent
    status = _COMMANDS[name][0](state, argument.strip())
    if picks != (state.model, state.preset, state.agent):
        state.keep_picks()
    return status


def _help(state: ChatState, _: str) -> None:
    for name, (_run, arguments, meaning) in _COMMANDS.items():
        _say(f"{f'/{name} {arguments}':<30}{meaning}")
    _say(f"{'/quit':<30}Leave")


def _list(names: list[str], picked: str | None) -> None:
    for name in names:
        _say(f"{'*' if name == picked else ' '} {one_line(name)}")


def _model(state: ChatState, name: str) -> None:
    if not name:
        offered = state.thread.wait(choices(state.config, state.scope))
        _list(offered.models, state.model or offered.default_model)
    elif name == "-":
        state.model = None
    else:
        check_served(name, state.config)
        state.model = name


def _preset(state: ChatState, name: str) -> None:
    presets = state.config.presets
    if not name:
        _list(list(presets), state.preset or state.config.section("defaults").get("preset"))
    elif name == "-" or name in presets:
        state.preset = None if name == "-" else name
    else:
        raise UsageError(Problem(f"unknown preset '{name}'", hint=suggest(name, presets, "presets")))


def _agent(state: ChatState, switch: str) -> None:
    if switch not in ("", "on", "off"):
        raise UsageError("write /agent on, or /agent off")
    state.agent = switch == "on" if switch else not state.agent
    _say(f"Agent mode is {'on' if state.agent else 'off'}.", aside=True)


def _retry(state: ChatState, _: str) -> Status:
    if state.unsent:
        return state.send(state.unsent)
    question = state.last_question()
    return state.send(question.content, question.id)


def _edit(state: ChatState, text: str) -> Status:
    if not text:
        raise UsageError("write /edit, and then the message that is to replace your last one")
    return state.send(text, state.last_question().id)


def _remove(state: ChatState, argument: str) -> None:
    if argument:
        raise UsageError("/remove takes nothing after it: it removes your last message")
    question = state.last_question()
    state.store.remove(state.chat or 0, question.id)
    _say(f"Removed '{one_line(question.content, 60)}' and its reply.", aside=True)


def _chats(state: ChatState, _: str) -> None:
    for chat in state.store.chats():
        _say(f"{'*' if chat.id == state.chat else ' '} {chat.id}  {one_line(chat.title) or '(empty)'}")


def _new(state: ChatState, _: str) -> None:
    state.chat = state.unsent = None


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise UsageError("give the number of a chat, as /chats lists it")
    return int(text)


def _open(state: ChatState, number: str) -> None:
    chat = state.store.chat(_number(number))
    state.chat, state.model, state.preset, state.agent = chat.id, chat.model, chat.preset, chat.agent
    state.unsent = None
    for message in state.store.messages(chat.id):
        _say(f"> {message.content}" if message.role == "user" else message.content)
        if message.role == "assistant":
            _say(_footer(message), aside=True)


def _rename(state: ChatState, title: str) -> None:
    if state.chat is None:
        raise UsageError("this chat has no messages yet")
    state.store.change(state.chat, ChatChange(title))


def _delete(state: ChatState, number: str) -> None:
    state.store.delete(_number(number))
    if state.chat == int(number):
        state.chat = None


def _memories(state: ChatState, _: str) -> None:
    for memory in state.store.memories():
        _say(f"{memory.key} = {memory.value} @{memory.confidence:g}")


def _remember(state: ChatState, text: str) -> None:
    if not (match := _FACT.fullmatch(text)):
        raise UsageError("write /remember KEY = VALUE, and if you like a confidence, such as @0.8")
    fact = Fact(match["key"], match["value"].strip(), float(match["confidence"] or 1))
    try:
        state.store.remember(fact, may_replace=False)
    except Conflict as held:
        asks = sys.stdin.isatty()
        _say(f"{held}. {'Replace it? [y/N]' if asks else 'It is replaced.'}", aside=True)
        if not asks or (_read(prompted=True) or "").strip().lower() in ("y", "yes"):
            state.store.remember(fact, may_replace=True)


def _forget(state: ChatState, key: str) -> None:
    ids = {memory.key: memory.id for memory in state.store.memories()}
    if key not in ids:
        raise UsageError(Problem(f"there is no memory '{key}'", hint=suggest(key, ids, "memories")))
    state.store.forget(ids[key])


_COMMANDS: dict[str, tuple[Callable[[ChatState, str], Status | None], str, str]] = {
    "model": (_model, "[NAME|-]", "List the models, pick one, or go back to the default"),
    "preset": (_preset, "[NAME|-]", "The same for presets"),
    "agent": (_agent, "[on|off]", "Answer with a planner and specialists"),
    "retry": (_retry, "", "Ask your last message again, in place of its reply"),
    "edit": (_edit, "TEXT", "Replace your last message, and ask again"),
    "remove": (_remove, "", "Remove your last message and its reply"),
    "chats": (_chats, "", "List the chats"),
    "new": (_new, "", "Start a chat"),
    "open": (_open, "NUMBER", "Show a chat and carry it on"),
    "rename": (_rename, "TITLE", "Rename this chat"),
    "delete": (_delete, "NUMBER", "Delete a chat"),
    "memories": (_memories, "", "List the memories"),
    "remember": (_remember, "KEY = VALUE [@0.8]", "Add or change a memory, with a confidence"),
    "forget": (_forget, "KEY", "Delete a memory"),
    "help": (_help, "", "Show this list"),
}


def _say(text: str, *, aside: bool = False, end: str = "\n") -> None:
    text = printable(text.replace("\r", "")) + end
    click.echo(click.style(text, dim=True) if aside else text, nl=False, err=aside)


def _footer(reply: ChatMessage) -> str:
    parts = [_MARKS.get(reply.status), reply.model]
    if (usage := reply.usage) and usage.output_tokens is not None:
        parts.append(f"{usage.input_tokens:,} in, {usage.output_tokens:,} out")
        parts.append(f"{usage.tokens_per_second or 0:,.1f} tokens/s")
    error = f"\nerror: {reply.error.code}: {one_line(reply.error.message, 2000)}" if reply.error else ""
    return f"[{'; '.join(filter(None, parts))}]{error}"


class _ReplyView:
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
            case Restarted():
                self._note("The answer broke off, and begins again.")
            case Planned(plan) if not self._titles:
                self._titles = [one_line(step["title"]) for step in plan["steps"]]
                self._note(f"Plan: {one_line(plan['title'])}")
                for step, title in zip(plan["steps"], self._titles, strict=True):
                    self._note(f"  {step['number']}. {title} ({step['specialist']})")
            case SpecialistEvent(work):
                self._note(f"Step {work.number}, {work.specialist}: {work.status}")
            case Done(message):
                self._note(_footer(message))

    def _stream(self, text: str, *, aside: bool) -> None:
        if self._open_line != aside:
            self._end_line()
        _say(text, aside=aside, end="")
        self._open_line = None if text.endswith("\n") else aside

    def _note(self, text: str) -> None:
        self._end_line()
        _say(text, aside=True)

    def _end_line(self) -> None:
        if self._open_line is not None:
            _say("", aside=self._open_line)
            self._open_line = None
