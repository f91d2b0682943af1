"""The SQLite file that keeps chats and memories. Each use is one short transaction, so processes share it."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import json

from forge.chat.records import Chat, ChatMessage, Fact, Memory, Prompt
from forge.core.errors import SetupError, UsageError
from forge.core.text import one_line
from forge.store.database import create_private

VERSION = 1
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


class NotFound(UsageError):
    pass


class Archive:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "chats.sqlite"

    def chats(self) -> list[Chat]:
        with self._open() as db:
            return [_as_chat(row) for row in db.execute("SELECT * FROM chats ORDER BY updated DESC, id DESC")]

    def chat(self, id: int) -> Chat:
        with self._open() as db:
            return _find(db, id)

    def begin(self) -> Chat:
        with self._open() as db:
            return _find(
                db, db.execute("INSERT INTO chats (updated) VALUES (?)", (time.time(),)).lastrowid or 0
            )

    def rename(self, id: int, title: str) -> Chat:
        with self._open() as db:
            db.execute("UPDATE chats SET title = ? WHERE id = ?", (title.strip(), id))
            return _find(db, id)

    def delete(self, id: int) -> None:
        with self._open() as db:
            db.execute("DELETE FROM chats WHERE id = ?", (_find(db, id).id,))

    def messages(self, chat: int) -> list[ChatMessage]:
        with self._open() as db:
            rows = db.execute("SELECT message FROM messages WHERE chat = ? ORDER BY id", (chat,)).fetchall()
        return [json.decode(message, type=ChatMessage) for (message,) in rows]

    def ask(self, id: int, prompt: Prompt) -> tuple[Chat, ChatMessage, ChatMessage]:
        """Add a question and its empty reply, which counts as stopped until it is kept as something else."""
        pair = ChatMessage(0, "user", prompt.content), ChatMessage(0, "assistant", status="stopped")
        with self._open() as db:
            title = _find(db, id).title or one_line(prompt.content, _TITLE_WIDTH)
            db.execute(
                "UPDATE chats SET title = ?, updated = ?, model = ?, preset = ?, agent = ? WHERE id = ?",
                (title, time.time(), prompt.model, prompt.preset, prompt.agent, id),
            )
            for message in pair:
                message.id = db.execute("INSERT INTO messages VALUES (NULL, ?, '')", (id,)).lastrowid or 0
                _write(db, message)
            return _find(db, id), *pair

    def keep(self, message: ChatMessage) -> None:
        with self._open() as db:
            _write(db, message)

    def memories(self) -> list[Memory]:
        with self._open() as db:
            return [Memory(*row) for row in db.execute("SELECT * FROM memories ORDER BY key")]

    def remember(self, fact: Fact) -> Memory:
        fields = fact.key.strip(), fact.value, fact.confidence
        with self._open() as db:
            db.execute(
                "INSERT INTO memories VALUES (NULL, ?, ?, ?) ON CONFLICT (key)"
                " DO UPDATE SET value = excluded.value, confidence = excluded.confidence",
                fields,
            )
            return Memory(*db.execute("SELECT * FROM memories WHERE key = ?", fields[:1]).fetchone())

    def revise(self, id: int, fact: Fact) -> Memory:
        key = fact.key.strip()
        with self._open() as db:
            if db.execute("SELECT 1 FROM memories WHERE key = ? AND id != ?", (key, id)).fetchone():
                raise UsageError(f"another memory has the key '{key}'")
            change = "UPDATE memories SET key = ?, value = ?, confidence = ? WHERE id = ?"
            if not db.execute(change, (key, fact.value, fact.confidence, id)).rowcount:
                raise NotFound(f"there is no memory {id}")
        return Memory(id, key, fact.value, fact.confidence)

    def forget(self, id: int) -> None:
        with self._open() as db:
            if not db.execute("DELETE FROM memories WHERE id = ?", (id,)).rowcount:
                raise NotFound(f"there is no memory {id}")

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            create_private(self._path)
            with closing(sqlite3.connect(self._path, timeout=10, isolation_level=None)) as db, db:
                db.execute("PRAGMA foreign_keys = ON")
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise SetupError(
                        f"{self._path} was written by a newer forge; upgrade, or set FORGE_STORE"
                    )
                if version == 0:
                    for part in _SCHEMA:
                        db.execute(f"CREATE {part}")
                    db.execute(f"PRAGMA user_version = {VERSION}")
                yield db
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot keep chats in {self._path}: {error}. FORGE_STORE moves it.") from None


def _as_chat(row: tuple[int, str, float, str | None, str | None, int]) -> Chat:
    return Chat(*row[:5], bool(row[5]))


def _find(db: sqlite3.Connection, id: int) -> Chat:
    if (row := db.execute("SELECT * FROM chats WHERE id = ?", (id,)).fetchone()) is None:
        raise NotFound(f"there is no chat {id}")
    return _as_chat(row)


def _write(db: sqlite3.Connection, message: ChatMessage) -> None:
    db.execute("UPDATE messages SET message = ? WHERE id = ?", (json.encode(message), message.id))
