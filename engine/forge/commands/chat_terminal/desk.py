"""The open chat and the user's picks."""

import asyncio
from queue import SimpleQueue
from typing import Any

from msgspec import ValidationError, convert

from forge.api import LoopThread
from forge.call.scope import CallScope
from forge.chat.events import ChatEvent
from forge.chat.turn import Turn
from forge.commands.chat_terminal.screen import ReplyView
from forge.core.errors import UsageError
from forge.pipeline.config import Config
from forge.store.chats import ChatStore, Prompt, Status


def checked[T](given: Any, kind: type[T]) -> T:
    try:
        return convert(given, kind)
    except ValidationError as error:
        raise UsageError(str(error)) from None


class Desk:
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

    def send(self, content: str) -> Status:
        """Shows the reply as it comes. An interrupt stops it, and is raised again once it is kept."""
        picks = {"model": self.model, "preset": self.preset, "agent": self.agent}
        events, view = SimpleQueue[ChatEvent | None](), ReplyView()
        turn = self._turn(checked({"content": content, **picks}, Prompt), events)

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
        return turn.reply.status

    def _turn(self, prompt: Prompt, events: SimpleQueue[ChatEvent | None]) -> Turn:
        chat = self.chat or self.store.begin().id
        try:
            turn = Turn(self.config, self.scope, chat, prompt, events.put)
        except UsageError:
            if self.chat is None:
                self.store.delete(chat)
            raise
        self.chat = chat
        return turn
