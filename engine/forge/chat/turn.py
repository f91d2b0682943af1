"""One question and its reply: how it is asked, told as it comes, and kept."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy

from msgspec.structs import replace

from forge.api import ChatOptions, chat_request
from forge.call.answers import fault_in
from forge.call.scope import CallScope
from forge.chat.agent import Agent, AgentView
from forge.chat.events import Done, Emit, Failed, Reasoning, Started, Text, Used
from forge.chat.history import Exchange, exchanges, fitting, memory_prompt, with_history
from forge.core.calls import Listener
from forge.core.chat import Message, Usage
from forge.core.errors import CallError, ErrorCode, ForgeError, UsageError
from forge.core.events import ReasoningDelta, StreamEvent, TextDelta
from forge.core.servers import Target
from forge.pipeline.config import Config
from forge.store.chat_records import Chat, ChatError, ChatMessage, Prompt, Spent
from forge.store.chats import ChatStore, off_loop

log = logging.getLogger("forge")
_SAVE_SECONDS = 1
_SHORTEST_STREAM_SECONDS = 0.05


def _picks(config: Config, prompt: Prompt) -> ChatOptions:
    defaults = config.section("defaults")
    options = ChatOptions(preset=prompt.preset or defaults.get("preset", ""))
    if prompt.model:
        options["model"] = prompt.model
    is_beaten = "max_tokens" in config.presets.get(prompt.preset or "", {})
    if isinstance(defaults.get("max_tokens"), int) and not is_beaten:
        options["max_tokens"] = defaults["max_tokens"]
    return options


async def _despite_cancelling[T](work: asyncio.Future[T]) -> T:
    """A write that has begun cannot be called back, so its outcome must be seen."""
    while not work.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([work])
    return work.result()


class Turn:
    def __init__(
        self, config: Config, scope: CallScope, chat: int | None, prompt: Prompt, emit: Emit
    ) -> None:
        """With no `chat`, it begins one. Raises UsageError if the prompt cannot be asked."""
        self._config, self._scope, self._prompt, self._emit = config, scope, prompt, emit
        self.chat = chat
        self._store = ChatStore(config.store_folder)
        if prompt.preset == config.section("defaults").get("preset"):
            prompt = replace(prompt, preset=None)  # By name too, it means what the file's defaults say.
        self._request, self._route = chat_request(config, prompt.content, **_picks(config, prompt))
        self._agent = Agent(config, prompt) if prompt.agent else None
        self._started = self._sent = time.monotonic()
        self._first_token: float | None = None
        self.reply = ChatMessage(0, "assistant", status="stopped")

    async def run(self) -> None:
        """Cancel it to stop the reply. It raises only before Started; after that, Done always follows."""
        with ExitStack() as held:
            chat, messages = await _despite_cancelling(off_loop(self._keep_question, held))
            *earlier, question, self.reply = messages
            self._emit(Started(chat, question))
            has_ended = asyncio.Event()
            keeping = asyncio.create_task(self._keep_reply(deepcopy(self.reply), has_ended))
            try:
                if (task := asyncio.current_task()) and not task.cancelling():
                    await self._answer(exchanges(earlier))
            finally:
                if self.reply.status == "replying":
                    self.reply.status = "stopped"
                has_ended.set()
                await _despite_cancelling(keeping)
                self._emit(Done(self.reply))

    def _keep_question(self, held: ExitStack) -> tuple[Chat, list[ChatMessage]]:
        if memories := memory_prompt(self._store.memories()):
            messages = Message("system", memories), *self._request.messages
            self._request = replace(self._request, messages=messages)
        if self.chat is None:
            if self._prompt.replaces is not None:
                raise UsageError("a new chat has no message to replace")
            self.chat = self._store.begin().id
        held.enter_context(self._store.holding(self.chat))
        return self._store.ask(self.chat, self._prompt)

    async def _keep_reply(self, kept: ChatMessage, has_ended: asyncio.Event) -> None:
        """Also while it comes, so that other windows see it and a kill loses little of it."""
        while kept.status == "replying":
            with suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), _SAVE_SECONDS)
            if kept == self.reply:
                continue
            kept = deepcopy(self.reply)
            try:
                await off_loop(self._store.keep, kept)
            except ForgeError as error:
                if kept.status != "replying":
                    self._fail("NOT_SAVED", f"this reply is not saved: {error}")

    async def _answer(self, history: list[Exchange]) -> None:
        try:
            self._try_failing_servers()
            history = await fitting(history, self._request, self._route, self._scope)
            await (self._delegate(self._agent, history) if self._agent else self._ask(history))
        except CallError as error:
            self._fail(error.code.value, error.message)
        except ForgeError as error:
            self._fail(ErrorCode.INVALID_REQUEST.value, str(error))
        except Exception as error:
            log.exception("a chat's reply crashed")
            self._fail(ErrorCode.STEP.value, f"forge or a plugin crashed: {error!r}")

    def _try_failing_servers(self) -> None:
        """A person who sends again wants a call, not the error that a resting breaker remembers."""
        service = self._scope.service
        if not self._agent:  # An agent's roles may have routes of their own.
            backends = self._scope.resolve(self._route).by_preference()
            if any(each.is_expected and each.breaker.opened_at is None for each in backends):
                return
        for endpoint in service.settings.endpoints:
            for breaker in service.breakers.of(endpoint).values():
                if breaker.opened_at is not None:
                    service.servers.forget(endpoint)
                    breaker.invite_probe()

    async def _ask(self, history: list[Exchange]) -> None:
        while True:
            try:
                request = with_history(self._request, history)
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
            reply.model,
            [reply.usage],
            writing if writing > _SHORTEST_STREAM_SECONDS else time.monotonic() - self._sent,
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
                self._emit(Text(event.text))
            elif isinstance(event, ReasoningDelta):
                self.reply.reasoning += event.text
                self._emit(Reasoning(event.text))

    async def _delegate(self, agent: Agent, history: list[Exchange]) -> None:
        messages, view = with_history(self._request, history).messages, AgentView(self.reply, self._emit)
        try:
            self.reply.content = await agent.answer(self._scope, messages, view)
            is_cut = agent.record.replies[-1].finish_reason == "length"
        except CallError as error:
            if not (is_cut := error.code is ErrorCode.TRUNCATED and view.is_answering):
                raise
        finally:
            view.end()
            if agent.record.replies:
                self._account(
                    agent.record.replies[-1].model, agent.usages(), time.monotonic() - self._started
                )
        self.reply.status = "cut" if is_cut else "complete"

    def _account(self, model: str, counts: Sequence[Usage | None], writing_seconds: float) -> None:
        spent = Spent(None, None, None, round(time.monotonic() - self._started, 3))
        if len(usages := [each for each in counts if each]) == len(counts):
            spent.input_tokens = sum(usage.input_tokens for usage in usages)
            spent.output_tokens = sum(usage.output_tokens for usage in usages)
            if writing_seconds:
                spent.tokens_per_second = round(spent.output_tokens / writing_seconds, 1)
        self.reply.model, self.reply.usage = model, spent
        self._emit(Used(spent))

    def _fail(self, code: str, message: str) -> None:
        self.reply.status, self.reply.error = "failed", ChatError(code, self._config.settings.scrub(message))
        self._emit(Failed(self.reply.error))
