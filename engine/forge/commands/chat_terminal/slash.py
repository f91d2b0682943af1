"""The commands that start with a slash."""

import re
from collections.abc import Callable

from forge.commands.chat_terminal.desk import Desk, checked
from forge.commands.chat_terminal.screen import footer, say
from forge.core.errors import Problem, UsageError, suggest
from forge.core.text import one_line
from forge.pipeline.config import check_served
from forge.serve.catalogue import choices
from forge.store.chats import Fact, Renaming

_FACT = re.compile(r"(?P<key>[^=]+)=(?P<value>.+?)(?:\s+@(?P<confidence>\d*\.?\d+))?", re.DOTALL)


def obey(desk: Desk, line: str) -> None:
    name, _, argument = line[1:].strip().partition(" ")
    if name not in _COMMANDS:
        hint = f"{suggest(name, _COMMANDS, 'commands')} // starts a message with a slash."
        raise UsageError(Problem(f"unknown command '/{one_line(name, 40)}'", hint=hint))
    _COMMANDS[name][0](desk, argument.strip())


def _help(desk: Desk, _: str) -> None:
    for name, (_run, arguments, meaning) in _COMMANDS.items():
        say(f"{f'/{name} {arguments}':<30}{meaning}")
    say(f"{'/quit':<30}Leave")


def _list(names: list[str], picked: str | None) -> None:
    for name in names:
        say(f"{'*' if name == picked else ' '} {one_line(name)}")


def _model(desk: Desk, name: str) -> None:
    if not name:
        offered = desk.thread.wait(choices(desk.config, desk.scope))
        _list(offered.models, desk.model or offered.default_model)
    elif name == "-":
        desk.model = None
    else:
        check_served(name, desk.config)
        desk.model = name


def _preset(desk: Desk, name: str) -> None:
    presets = desk.config.presets
    if not name:
        _list(list(presets), desk.preset or desk.config.section("defaults").get("preset"))
    elif name == "-" or name in presets:
        desk.preset = None if name == "-" else name
    else:
        raise UsageError(Problem(f"unknown preset '{name}'", hint=suggest(name, presets, "presets")))


def _agent(desk: Desk, state: str) -> None:
    if state not in ("", "on", "off"):
        raise UsageError("write /agent on, or /agent off")
    desk.agent = state == "on" if state else not desk.agent
    say(f"Agent mode is {'on' if desk.agent else 'off'}.", aside=True)


def _chats(desk: Desk, _: str) -> None:
    for chat in desk.store.chats():
        say(f"{'*' if chat.id == desk.chat else ' '} {chat.id}  {one_line(chat.title) or '(empty)'}")


def _new(desk: Desk, _: str) -> None:
    desk.chat = None


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise UsageError("give the number of a chat, as /chats lists it")
    return int(text)


def _open(desk: Desk, number: str) -> None:
    chat = desk.store.chat(_number(number))
    desk.chat, desk.model, desk.preset, desk.agent = chat.id, chat.model, chat.preset, chat.agent
    for message in desk.store.messages(chat.id):
        say(f"> {message.content}" if message.role == "user" else message.content)
        if message.role == "assistant":
            say(footer(message), aside=True)


def _rename(desk: Desk, title: str) -> None:
    if desk.chat is None:
        raise UsageError("this chat has no messages yet")
    desk.store.rename(desk.chat, checked({"title": title}, Renaming).title)


def _delete(desk: Desk, number: str) -> None:
    desk.store.delete(_number(number))
    if desk.chat == int(number):
        desk.chat = None


def _memories(desk: Desk, _: str) -> None:
    for memory in desk.store.memories():
        say(f"{memory.key} = {memory.value} @{memory.confidence:g}")


def _remember(desk: Desk, text: str) -> None:
    if not (match := _FACT.fullmatch(text)):
        raise UsageError("write /remember KEY = VALUE, and if you like a confidence, such as @0.8")
    fact = {
        "key": match["key"],
        "value": match["value"].strip(),
        "confidence": float(match["confidence"] or 1),
    }
    desk.store.remember(checked(fact, Fact))


def _forget(desk: Desk, key: str) -> None:
    ids = {memory.key: memory.id for memory in desk.store.memories()}
    if key not in ids:
        raise UsageError(Problem(f"there is no memory '{key}'", hint=suggest(key, ids, "memories")))
    desk.store.forget(ids[key])


_COMMANDS: dict[str, tuple[Callable[[Desk, str], None], str, str]] = {
    "model": (_model, "[NAME|-]", "List the models, pick one, or go back to the default"),
    "preset": (_preset, "[NAME|-]", "The same for presets"),
    "agent": (_agent, "[on|off]", "Answer with a planner and specialists"),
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
