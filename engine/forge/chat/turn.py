"""One question and its reply, and what the model is shown of the memories and of the chat so far."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from msgspec.structs import replace

from forge.api import ChatOptions, chat_request
from forge.call.answers import fault_in
from forge.call.scope import CallScope
from forge.chat.agent import Agent, AgentView
from forge.chat.events import ChatEvent, Done, Emit, Failed, Reasoning, Started, Text, Used
from forge.core.calls import Listener
from forge.core.chat import Message, Reply, Request
from forge.core.errors import CallError, ErrorCode, ForgeError, SetupError
from forge.core.events import ReasoningDelta, StreamEvent, TextDelta
from forge.core.servers import Target
from forge.core.settings import Route
from forge.pipeline.config import Config
from forge.store.chats import ChatError, ChatMessage, ChatStore, Memory, Prompt, Spent

log = logging.getLogger("forge")
_SAVE_SECONDS = 2
_SHORTEST_STREAM_SECONDS = 0.05
_MOST_MESSAGES = 20
_TOKENS_FOR_REPLY = 4096


def _picks(config: Config, prompt: Prompt) -> ChatOptions:
    defaults = config.section("defaults")
    options = ChatOptions(preset=prompt.preset or defaults.get("preset", ""))
    if prompt.model:
        options["model"] = prompt.model
    is_beaten = "max_tokens" in config.presets.get(prompt.preset or "", {})
    if isinstance(defaults.get("max_tokens"), int) and not is_beaten:
        options["max_tokens"] = defaults["max_tokens"]
    return options


class Turn:
    def __init__(self, config: Config, scope: CallScope, chat: int, prompt: Prompt, emit: Emit) -> None:
        """Keeps the question. Raises UsageError, and keeps nothing, if it cannot be asked."""
        self._config, self._scope, self._emit = config, scope, emit
        self._store = ChatStore(config.store_folder)
        options = _picks(config, prompt)
        if memories := _memory_prompt(self._store.memories()):
            options["system"] = memories
        self._request, self._route = chat_request(config, prompt.content, **options)
        self._agent = Agent(config, prompt) if prompt.agent else None
        self._history = _exchanges(self._store.messages(chat))
        titled, question, self.reply = self._store.ask(chat, prompt)
        self._started = self._saved = self._sent = time.monotonic()
        self._first_token: float | None = None
        emit(Started(titled, question))

    async def run(self) -> None:
        """Cancel it to stop the reply. However it ends, what has come is kept and Done is emitted."""
        try:
            history = await _fitting(self._history, self._request, self._route, self._scope)
            await (self._delegate(self._agent, history) if self._agent else self._ask(history))
        except CallError as error:
            self._fail(error.code.value, error.message)
        except ForgeError as error:
            self._fail(ErrorCode.INVALID_REQUEST.value, str(error))
        except Exception as error:
            log.exception("a chat's reply crashed")
            self._fail(ErrorCode.STEP.value, f"forge or a plugin crashed: {error!r}")
        finally:
            try:
                self._store.keep(self.reply)
            except SetupError as error:
                self._fail(ErrorCode.ABORTED.value, str(error))
            self._emit(Done(self.reply))

    async def _ask(self, history: list[list[Message]]) -> None:
        while True:
            try:
                request = _with_history(self._request, history)
                reply = await self._scope.live(request, self._route, self._hear)
                break
            except CallError as error:
                # Some servers tell their window only by refusing.
                if error.code is not ErrorCode.OVERFLOW or not history or self._first_token:
                    raise
                history = history[1:]
        self.reply.content, self.reply.reasoning = reply.text, reply.reasoning
        writing = time.monotonic() - (self._first_token or self._sent)
        self._account(
            [reply], writing if writing > _SHORTEST_STREAM_SECONDS else time.monotonic() - self._sent
        )
        if reply.finish_reason != "length" and (fault := fault_in(reply, allow_truncated=False)):
            raise fault
        self.reply.status = "cut" if reply.finish_reason == "length" else "complete"

    def _hear(self, target: Target) -> Listener:
        self.reply.model, self._sent = target.model, time.monotonic()
        return self._take

    async def _take(self, events: list[StreamEvent]) -> None:
        self._first_token = self._first_token or time.monotonic()
        for event in events:
            if isinstance(event, TextDelta):
                self.reply.content += event.text
                self._tell(Text(event.text))
            elif isinstance(event, ReasoningDelta):
                self.reply.reasoning += event.text
                self._tell(Reasoning(event.text))

    async def _delegate(self, agent: Agent, history: list[list[Message]]) -> None:
        messages, view = _with_history(self._request, history).messages, AgentView(self.reply, self._tell)
        try:
            self.reply.content = await agent.answer(self._scope, messages, view)
            self._emit(Text(self.reply.content))
            self.reply.status = "complete"
        finally:
            view.end()
            if agent.record.replies:
                self._account(agent.record.replies, time.monotonic() - self._started)

    def _tell(self, event: ChatEvent) -> None:
        """Also keeps the reply now and then, so that a kill loses little of it."""
        self._emit(event)
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            with suppress(SetupError):  # The last write reports it.
                self._store.keep(self.reply)
            self._saved = time.monotonic()

    def _account(self, replies: Sequence[Reply], writing_seconds: float) -> None:
        spent = Spent(None, None, None, round(time.monotonic() - self._started, 3))
        if len(usages := [reply.usage for reply in replies if reply.usage]) == len(replies):
            spent.input_tokens = sum(usage.input_tokens for usage in usages)
            spent.output_tokens = sum(usage.output_tokens for usage in usages)
            if writing_seconds:
                spent.tokens_per_second = round(spent.output_tokens / writing_seconds, 1)
        self.reply.model, self.reply.usage = replies[-1].model, spent
        self._emit(Used(spent))

    def _fail(self, code: str, message: str) -> None:
        self.reply.status, self.reply.error = "failed", ChatError(code, self._config.settings.scrub(message))
        self._emit(Failed(self.reply.error))


def _memory_prompt(memories: Sequence[Memory]) -> str:
    lines = [f"- {each.key}: {each.value} (confidence {each.confidence:g})" for each in memories]
    heading = "What you remember about the user, with a confidence from 0 to 1. Use it where it helps."
    return "\n".join([heading, *lines]) if lines else ""


def _exchanges(kept: Sequence[ChatMessage]) -> list[list[Message]]:
    """Each recent question, with its reply if that has text and did not fail."""
    found = []
    for question, reply in pairwise(kept):
        if question.role != "user" or reply.id != question.id + 1:
            continue  # A file that was damaged may have lost half of an exchange.
        if reply.status != "failed" and reply.content.strip():
            found.append([Message("user", question.content), Message("assistant", reply.content)])
        elif not (reply.error and reply.error.code in (ErrorCode.OVERFLOW, ErrorCode.REFUSED)):
            found.append([Message("user", question.content)])
    found = found[-_MOST_MESSAGES:]
    while sum(map(len, found)) > _MOST_MESSAGES:
        del found[0]
    return found


def _with_history(request: Request, history: Sequence[list[Message]]) -> Request:
    """Questions in a row become one message, since many chat templates refuse roles that do not alternate."""
    *messages, question = request.messages
    for message in (*(message for exchange in history for message in exchange), question):
        if not messages or messages[-1].role != message.role:
            messages.append(message)
        elif messages[-1].content != message.content:
            messages[-1] = Message(message.role, f"{messages[-1].content}\n\n{message.content}")
    return replace(request, messages=tuple(messages))


async def _fitting(
    history: list[list[Message]], request: Request, route: Route, scope: CallScope
) -> list[list[Message]]:
    """The newest exchanges that leave room for a reply, as the pre-flight stage counts."""
    if not history:
        return history
    try:
        target = await scope.first_target(route)
    except CallError:
        return history  # The call itself reports it.
    served = target.info and (target.info.window or target.info.max_window)
    if not (windows := [each for each in (target.settings.context_window, served) if each]):
        return history
    room = min(windows) - (request.max_tokens or min(min(windows) // 4, _TOKENS_FOR_REPLY))
    while history:
        whole = _with_history(request, history)
        if (
            whole.most_input_tokens() <= room
            or await scope.service.stages.preflight.count(whole, target) <= room
        ):
            break
        history = history[1:]
    return history
