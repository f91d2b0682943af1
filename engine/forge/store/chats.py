"""Kept chats and memories: their records, which are also the console's JSON, and their SQLite file."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from forge.core import limits
from forge.core.errors import UsageError
from forge.core.text import one_line
from forge.store.database import Database

Title = Annotated[str, Meta(pattern=r"\S", max_length=limits.CHAT_NAME_CHARS)]
Status = Literal["complete", "stopped", "cut", "failed"]
_VERSION = 1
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


class Chat(Struct):
    id: int
    title: str
    """Empty until it is renamed or has a message."""
    updated: float
    """Seconds since 1970."""
    model: str | None = None
    preset: str | None = None
    agent: bool = False
    """These three are as its last prompt had them."""


class Renaming(Struct, forbid_unknown_fields=True):
    title: Title


class Prompt(Struct, forbid_unknown_fields=True):
    content: Annotated[str, Meta(pattern=r"\S", max_length=limits.CHAT_MESSAGE_CHARS)]
    model: str | None = None
    preset: str | None = None
    agent: bool = False


class Spent(Struct):
    """None where the server does not say."""

    input_tokens: int | None
    output_tokens: int | None
    tokens_per_second: float | None
    seconds: float


class ChatError(Struct):
    code: str
    message: str


class Work(Struct):
    """One specialist's part in an agent's reply."""

    number: int
    """Its step in the plan, from 1."""
    specialist: str
    status: Literal["thinking", "reviewing", "completed", "failed", "stopped"] = "thinking"
    thinking: str = ""
    """Its reasoning, tool calls and text so far, as plain text."""
    content: str = ""
    html: str = ""


class ChatMessage(Struct):
    id: int
    role: Literal["user", "assistant"]
    content: str = ""
    html: str = ""
    """A reply's `content`, safe to put in a page. Every other field is plain text."""
    reasoning: str = ""
    status: Status = "complete"
    error: ChatError | None = None
    model: str | None = None
    usage: Spent | None = None
    plan: dict[str, Any] | None = None
    """As in docs/how-to/use-tools-and-agents.md: title, overview, status and steps."""
    work: list[Work] = []


class Fact(Struct, forbid_unknown_fields=True):
    key: Title
    value: Annotated[str, Meta(pattern=r"\S", max_length=limits.MEMORY_CHARS)]
    confidence: Annotated[float, Meta(ge=0, le=1)] = 1.0


class Memory(Struct):
    id: int
    key: str
    value: str
    confidence: float


class NotFound(UsageError):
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

    def rename(self, id: int, title: str) -> Chat:
        def update(db: sqlite3.Connection) -> Chat:
            db.execute("UPDATE chats SET title = ? WHERE id = ?", (title.strip(), id))
            return _find(db, id)

        return self._transact(update)

    def delete(self, id: int) -> None:
        def delete(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM chats WHERE id = ?", (_find(db, id).id,))
            db.execute("DELETE FROM messages WHERE chat = ?", (id,))

        self._transact(delete)

    def messages(self, chat: int) -> list[ChatMessage]:
        rows = self._read("SELECT message FROM messages WHERE chat = ? ORDER BY id", chat)
        return [json.decode(message, type=ChatMessage) for (message,) in rows]

    def ask(self, id: int, prompt: Prompt) -> tuple[Chat, ChatMessage, ChatMessage]:
        """Add a question and its empty reply, which counts as stopped until it is kept as something else."""
        pair = ChatMessage(0, "user", prompt.content), ChatMessage(0, "assistant", status="stopped")

        def insert(db: sqlite3.Connection) -> Chat:
            title = _find(db, id).title or one_line(prompt.content, _TITLE_WIDTH)
            db.execute(
                "UPDATE chats SET title = ?, updated = ?, model = ?, preset = ?, agent = ? WHERE id = ?",
                (title, time.time(), prompt.model, prompt.preset, prompt.agent, id),
            )
            for message in pair:
                message.id = db.execute("INSERT INTO messages VALUES (NULL, ?, '')", (id,)).lastrowid or 0
                _write(db, message)
            return _find(db, id)

        return self._transact(insert), *pair

    def keep(self, message: ChatMessage) -> None:
        self._transact(lambda db: _write(db, message))

    def memories(self) -> list[Memory]:
        return [Memory(*row) for row in self._read("SELECT * FROM memories ORDER BY key")]

    def remember(self, fact: Fact) -> Memory:
        fields = fact.key.strip(), fact.value, fact.confidence

        def upsert(db: sqlite3.Connection) -> Memory:
            db.execute(
                "INSERT INTO memories VALUES (NULL, ?, ?, ?) ON CONFLICT (key)"
                " DO UPDATE SET value = excluded.value, confidence = excluded.confidence",
                fields,
            )
            return Memory(*db.execute("SELECT * FROM memories WHERE key = ?", fields[:1]).fetchone())

        return self._transact(upsert)

    def revise(self, id: int, fact: Fact) -> Memory:
        key = fact.key.strip()

        def update(db: sqlite3.Connection) -> Memory:
            if db.execute("SELECT 1 FROM memories WHERE key = ? AND id != ?", (key, id)).fetchone():
                raise UsageError(f"another memory has the key '{key}'")
            change = "UPDATE memories SET key = ?, value = ?, confidence = ? WHERE id = ?"
            if not db.execute(change, (key, fact.value, fact.confidence, id)).rowcount:
                raise NotFound(f"there is no memory {id}")
            return Memory(id, key, fact.value, fact.confidence)

        return self._transact(update)

    def forget(self, id: int) -> None:
        if not self._transact(lambda db: db.execute("DELETE FROM memories WHERE id = ?", (id,)).rowcount):
            raise NotFound(f"there is no memory {id}")

    def _read(self, query: str, *values: object) -> list[Any]:
        with closing(Database(self._path, _VERSION, _create_tables)) as file:
            return file.read(query, values)

    def _transact[T](self, change: Callable[[sqlite3.Connection], T]) -> T:
        def erasing(db: sqlite3.Connection) -> T:
            db.execute("PRAGMA secure_delete = ON")
            return change(db)

        # Closing also empties the write-ahead log, which would keep deleted text.
        with closing(Database(self._path, _VERSION, _create_tables)) as file:
            return file.write(erasing)


def _create_tables(db: sqlite3.Connection, _: int) -> None:
    for part in _SCHEMA:
        db.execute(f"CREATE {part}")


def _as_chat(row: tuple[int, str, float, str | None, str | None, int]) -> Chat:
    return Chat(*row[:5], bool(row[5]))


def _find(db: sqlite3.Connection, id: int) -> Chat:
    if (row := db.execute("SELECT * FROM chats WHERE id = ?", (id,)).fetchone()) is None:
        raise NotFound(f"there is no chat {id}")
    return _as_chat(row)


def _write(db: sqlite3.Connection, message: ChatMessage) -> None:
    db.execute("UPDATE messages SET message = ? WHERE id = ?", (json.encode(message), message.id))
