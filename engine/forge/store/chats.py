"""The SQLite file of chats and memories."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec import json, to_builtins

from forge.core.errors import SetupError, UsageError
from forge.core.text import one_line
from forge.store.chat_records import Chat, ChatChange, ChatMessage, Fact, Memory, Prompt
from forge.store.database import Database
from forge.store.locks import release, try_lock

_VERSION = 2
_SECONDS_FOR_FILE = 10
_SECONDS_FOR_CHAT = 2
"""A reply that was just stopped needs a moment to be kept."""
_TITLE_WIDTH = 60
# AUTOINCREMENT, so that a page or a reply that holds a deleted id can never reach a newer row.
_ID = "id INTEGER PRIMARY KEY AUTOINCREMENT"
_SCHEMA = (
    f"TABLE chats ({_ID}, title TEXT NOT NULL DEFAULT '', updated REAL NOT NULL,"
    " model TEXT, preset TEXT, agent INTEGER NOT NULL DEFAULT 0)",
    f"TABLE messages ({_ID}, chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,"
    " message BLOB NOT NULL)",
    "INDEX messages_of_chat ON messages (chat)",
    f"TABLE memories ({_ID}, key TEXT NOT NULL UNIQUE, value TEXT NOT NULL, confidence REAL NOT NULL)",
)
# Not the loop's own threads, which a locked file would use up, and which look up the gateway's hosts.
_THREADS = ThreadPoolExecutor(4, "chats")


def off_loop[T, *Ts](use: Callable[[*Ts], T], *arguments: *Ts) -> asyncio.Future[T]:
    """Any use of a ChatStore may wait for a lock, so async code makes it through this."""
    return asyncio.get_running_loop().run_in_executor(_THREADS, use, *arguments)


class NotFound(UsageError):
    pass


class Conflict(UsageError):
    pass


class ChatStore:
    """Each use opens the file for one short transaction, so processes and threads share it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "chats.sqlite"

    def chats(self) -> list[Chat]:
        return [_as_chat(row) for row in self._read("SELECT * FROM chats ORDER BY updated DESC, id DESC")]

    def chat(self, id: int) -> Chat:
        return self._transact(lambda db: _find(db, id))

    def begin(self) -> Chat:
        def insert(db: sqlite3.Connection) -> Chat:
            id = db.execute("INSERT INTO chats (updated) VALUES (?)", (time.time(),)).lastrowid or 0
            # After damage, the id may be that of a lost chat whose messages were recovered.
            db.execute("DELETE FROM messages WHERE chat = ?", (id,))
            return _find(db, id)

        return self._transact(insert)

    def change(self, id: int, change: ChatChange) -> Chat:
        def update(db: sqlite3.Connection) -> Chat:
            for column, value in to_builtins(change).items():
                db.execute(f"UPDATE chats SET {column} = ? WHERE id = ?", (value, id))
            return _find(db, id)

        return self._transact(update)

    def delete(self, id: int) -> None:
        def delete(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM chats WHERE id = ?", (_find(db, id).id,))
            db.execute("DELETE FROM messages WHERE chat = ?", (id,))

        self._transact(delete)

    def messages(self, chat: int) -> list[ChatMessage]:
        found = self._transact(lambda db: _messages(db, chat))
        if any(each.status == "replying" for each in found):
            with self._lock(chat, 0) as is_free:
                if is_free:
                    return self._transact(lambda db: _settled(db, chat))
        return found

    @contextmanager
    def holding(self, chat: int) -> Iterator[None]:
        """Whoever writes a reply holds its chat. The lock goes with a killed process, which shows its end."""
        with self._lock(chat, _SECONDS_FOR_CHAT) as is_free:
            if not is_free:
                raise Conflict("a reply is still being written to this chat, in another window")
            yield

    def ask(self, id: int, prompt: Prompt) -> tuple[Chat, list[ChatMessage]]:
        """Adds a question and its empty reply to a chat that is held. They end the messages given."""
        pair = [ChatMessage(0, "user", prompt.content), ChatMessage(0, "assistant", status="replying")]

        def insert(db: sqlite3.Connection) -> tuple[Chat, list[ChatMessage]]:
            before = _settled(db, id)
            place = len(before) if prompt.replaces is None else _place(before, prompt.replaces)
            _drop(db, before[place:])
            for message in pair:
                message.id = db.execute("INSERT INTO messages VALUES (NULL, ?, '')", (id,)).lastrowid or 0
                _write(db, message)
            picks = prompt.model, prompt.preset, prompt.agent
            db.execute("UPDATE chats SET model = ?, preset = ?, agent = ? WHERE id = ?", (*picks, id))
            after = before[:place] + pair
            return _touched(db, id, before, after), after

        return self._transact(insert)

    def keep(self, message: ChatMessage) -> None:
        if not self._transact(lambda db: _write(db, message)):
            raise NotFound("the chat was deleted in another window")

    def remove(self, id: int, question: int) -> None:
        """Removes a question and its reply."""

        def delete(db: sqlite3.Connection) -> None:
            before = _settled(db, id)
            place = _place(before, question)
            pair = [before[place], *(each for each in before[place + 1 : place + 2] if each.role != "user")]
            _drop(db, pair)
            _touched(db, id, before, before[:place] + before[place + len(pair) :])

        with self.holding(id):
            self._transact(delete)

    def memories(self) -> list[Memory]:
        return [Memory(*row) for row in self._read("SELECT * FROM memories ORDER BY key")]

    def remember(self, fact: Fact, may_replace: bool) -> Memory:
        fields = fact.key, fact.value, fact.confidence

        def upsert(db: sqlite3.Connection) -> Memory:
            old = db.execute("SELECT value FROM memories WHERE key = ?", fields[:1]).fetchone()
            if old and not may_replace:
                raise Conflict(f"the key '{fact.key}' already holds '{old[0]}'")
            db.execute(
                "INSERT INTO memories VALUES (NULL, ?, ?, ?) ON CONFLICT (key)"
                " DO UPDATE SET value = excluded.value, confidence = excluded.confidence",
                fields,
            )
            return Memory(*db.execute("SELECT * FROM memories WHERE key = ?", fields[:1]).fetchone())

        return self._transact(upsert)

    def revise(self, id: int, fact: Fact) -> Memory:
        key = fact.key

        def update(db: sqlite3.Connection) -> Memory:
            if db.execute("SELECT 1 FROM memories WHERE key = ? AND id != ?", (key, id)).fetchone():
                raise UsageError(f"another memory has the key '{key}'")
            change = "UPDATE memories SET key = ?, value = ?, confidence = ? WHERE id = ?"
            if not db.execute(change, (key, fact.value, fact.confidence, id)).rowcount:
                raise NotFound("that memory has been deleted")
            return Memory(id, key, fact.value, fact.confidence)

        return self._transact(update)

    def forget(self, id: int) -> None:
        if not self._transact(lambda db: db.execute("DELETE FROM memories WHERE id = ?", (id,)).rowcount):
            raise NotFound("that memory has been deleted")

    @contextmanager
    def _lock(self, chat: int, seconds: float) -> Iterator[bool]:
        file, deadline = self._path.with_name(f"chat-{chat}.lock"), time.monotonic() + seconds
        try:
            while not (lock := try_lock(file)) and time.monotonic() < deadline:
                time.sleep(0.02)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot lock {file}: {error}") from None
        try:
            yield lock is not None
        finally:
            if lock is not None:
                release(file, lock)

    def _open(self) -> closing[Database]:
        return closing(Database(self._path, _VERSION, _migrate, patience=_SECONDS_FOR_FILE))

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._open() as file:
            return file.read(query, values)

    def _transact[T](self, change: Callable[[sqlite3.Connection], T]) -> T:
        def erasing(db: sqlite3.Connection) -> T:
            db.execute("PRAGMA secure_delete = ON")
            return change(db)

        # Closing also empties the write-ahead log, which would keep deleted text.
        with self._open() as file:
            return file.write(erasing)


def _migrate(db: sqlite3.Connection, version: int) -> None:
    if version == 0:
        for part in _SCHEMA:
            db.execute(f"CREATE {part}")
        return
    # Version 1 kept an agent's stopped step as not yet begun.
    for (data,) in db.execute("SELECT message FROM messages").fetchall():
        if (message := json.decode(data, type=ChatMessage)).plan:
            message.stop_work()
            _write(db, message)


def _as_chat(row: tuple[int, str, float, str | None, str | None, int]) -> Chat:
    return Chat(*row[:5], bool(row[5]))


def _find(db: sqlite3.Connection, id: int) -> Chat:
    if (row := db.execute("SELECT * FROM chats WHERE id = ?", (id,)).fetchone()) is None:
        raise NotFound(f"chat {id} has been deleted, or never existed")
    return _as_chat(row)


def _messages(db: sqlite3.Connection, chat: int) -> list[ChatMessage]:
    rows = db.execute("SELECT message FROM messages WHERE chat = ? ORDER BY id", (_find(db, chat).id,))
    return [json.decode(message, type=ChatMessage) for (message,) in rows]


def _settled(db: sqlite3.Connection, chat: int) -> list[ChatMessage]:
    """The messages of a chat that we hold, so that nobody can still be writing one."""
    found = _messages(db, chat)
    for message in found:
        if message.status == "replying":
            message.status = "interrupted"
            message.stop_work()
            _write(db, message)
    return found


def _place(messages: list[ChatMessage], question: int) -> int:
    for place, message in enumerate(messages):
        if (message.id, message.role) == (question, "user"):
            return place
    raise Conflict("that message is no longer in this chat")


def _touched(db: sqlite3.Connection, id: int, before: list[ChatMessage], after: list[ChatMessage]) -> Chat:
    """A title that was taken from the first message follows it."""
    old, new = (one_line(each[0].content, _TITLE_WIDTH) if each else "" for each in (before, after))
    db.execute("UPDATE chats SET title = ? WHERE id = ? AND title IN ('', ?)", (new, id, old))
    db.execute("UPDATE chats SET updated = ? WHERE id = ?", (time.time(), id))
    return _find(db, id)


def _drop(db: sqlite3.Connection, messages: list[ChatMessage]) -> None:
    db.executemany("DELETE FROM messages WHERE id = ?", [(each.id,) for each in messages])


def _write(db: sqlite3.Connection, message: ChatMessage) -> bool:
    change = "UPDATE messages SET message = ? WHERE id = ?"
    return bool(db.execute(change, (json.encode(message), message.id)).rowcount)
