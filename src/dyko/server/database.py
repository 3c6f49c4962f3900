"""The project's SQLite database: keyed JSON entries, and the history of every change to them."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import RLock
from typing import Any

from dyko.core.errors import InputError

type EntryKey = tuple[str, str]  # kind and key
type Edits = Mapping[EntryKey, str | None]  # the new JSON value, or None to delete the entry

APPLICATION_ID = 0x64796B6F  # "dyko"
# Script i takes a database from schema version i to i + 1. Append scripts; never edit a released one.
MIGRATIONS = (
    f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE entries (
        kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (kind, key)
    ) STRICT;
    CREATE TABLE changes (
        revision INTEGER PRIMARY KEY,
        created_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')),
        client_id TEXT NOT NULL,
        description TEXT NOT NULL,
        is_revertible INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE edits (
        revision INTEGER NOT NULL REFERENCES changes,
        kind TEXT NOT NULL, key TEXT NOT NULL, old_value TEXT, new_value TEXT,
        PRIMARY KEY (revision, kind, key)
    ) STRICT;
    CREATE INDEX edits_by_entry ON edits (kind, key, revision);
    CREATE TABLE models (number INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE) STRICT;
    CREATE TABLE viewed_slides (slide_id TEXT PRIMARY KEY) STRICT;
    """,
)


class ConflictError(InputError):
    """An entry was changed after the client last read it."""


@dataclass(frozen=True)
class Client:
    """The author of a change, and the revision that it had displayed."""

    id: str
    revision: int


@dataclass(frozen=True)
class Change:
    revision: int
    created_at: str
    description: str
    is_revertible: bool


class Database:
    """One connection, shared by threads. A method that writes returns once the data is on disk."""

    def __init__(self, path: Path) -> None:
        self._lock = RLock()
        try:
            self._connection = sqlite3.connect(path, autocommit=True, check_same_thread=False)
            try:
                self._connection.execute("PRAGMA synchronous = EXTRA")
                self._migrate(path)
            except BaseException:
                self._connection.close()
                raise
        except sqlite3.Error as error:
            raise InputError(f"{path} cannot be opened as a review project: {error}.") from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def read_entries(self) -> dict[EntryKey, str]:
        return {
            (kind, key): value for kind, key, value in self._query("SELECT kind, key, value FROM entries")
        }

    def read_changes(self, max_count: int, before_revision: int = 2**62) -> list[Change]:
        """Return the last `max_count` changes that precede `before_revision`, the newest first."""
        rows = self._query(
            "SELECT revision, created_at, description, is_revertible FROM changes "
            "WHERE revision < ? ORDER BY revision DESC LIMIT ?",
            before_revision,
            max_count,
        )
        return [Change(revision, time, text, bool(flag)) for revision, time, text, flag in rows]

    def write_change(self, edits: Edits, description: str, client: Client, *, is_revertible: bool) -> Change:
        """Apply all of `edits` or none. Refuse an entry that another client changed unseen by `client`."""
        with self._open_transaction():
            [(revision,)] = self._query(
                "INSERT INTO changes (client_id, description, is_revertible) VALUES (?, ?, ?) "
                "RETURNING revision",
                client.id,
                description,
                is_revertible,
            )
            for (kind, key), value in edits.items():
                self._check_conflict(kind, key, client)
                self._query(
                    "INSERT INTO edits VALUES (?, ?, ?, ?, ?)",
                    *(revision, kind, key, self._read_value(kind, key), value),
                )
                if value is None:
                    self._query("DELETE FROM entries WHERE kind = ? AND key = ?", kind, key)
                else:
                    self._query("REPLACE INTO entries VALUES (?, ?, ?)", kind, key, value)
            return self.read_changes(1)[0]

    def read_inverse_edits(self, revision: int) -> tuple[Change, Edits]:
        """Return the change `revision` and the edits that revert it, unless a later change overwrote it."""
        changes = self.read_changes(1, revision + 1)
        if not changes or changes[0].revision != revision or not changes[0].is_revertible:
            raise InputError(f"Change {revision} does not exist, or cannot be undone.")
        rows = self._query("SELECT kind, key, old_value, new_value FROM edits WHERE revision = ?", revision)
        if any(self._read_value(kind, key) != new_value for kind, key, _, new_value in rows):
            raise ConflictError("A later change has replaced this one. Undo the later change first.")
        return changes[0], {(kind, key): old_value for kind, key, old_value, _ in rows}

    def read_edited_keys(self, kind: str) -> set[str]:
        """Return the keys of `kind` that any change has written, including deleted ones."""
        return {key for (key,) in self._query("SELECT DISTINCT key FROM edits WHERE kind = ?", kind)}

    def assign_model_number(self, digest: str) -> int:
        """Return the number of the model whose inputs have `digest`. New inputs get the next number."""
        with self._lock:
            self._query("INSERT OR IGNORE INTO models (digest) VALUES (?)", digest)
            return int(self._query("SELECT number FROM models WHERE digest = ?", digest)[0][0])

    def record_viewed_slide(self, slide_id: str) -> None:
        """Record that a model's evidence for `slide_id` was displayed."""
        self._query("INSERT OR IGNORE INTO viewed_slides VALUES (?)", slide_id)

    def read_viewed_slides(self) -> set[str]:
        return {slide_id for (slide_id,) in self._query("SELECT slide_id FROM viewed_slides")}

    def _migrate(self, path: Path) -> None:
        """Bring the schema to the current version, one transaction per version."""
        [(version,)] = self._query("PRAGMA user_version")
        [(application_id,)] = self._query("PRAGMA application_id")
        if application_id != APPLICATION_ID and self._query("SELECT 1 FROM sqlite_schema"):
            raise InputError(f"{path} is another program's database. Choose another directory.")
        if version > len(MIGRATIONS):
            raise InputError(
                f"{path} has schema version {version}, but this dyko reads up to {len(MIGRATIONS)}. "
                "Upgrade dyko."
            )
        for next_version, script in enumerate(MIGRATIONS[version:], version + 1):
            with self._open_transaction():
                self._connection.executescript(f"{script}; PRAGMA user_version = {next_version}")

    def _check_conflict(self, kind: str, key: str, client: Client) -> None:
        if rows := self._query(
            "SELECT description FROM edits JOIN changes USING (revision) "
            "WHERE kind = ? AND key = ? AND revision > ? AND client_id != ? ORDER BY revision DESC LIMIT 1",
            *(kind, key, client.revision, client.id),
        ):
            raise ConflictError(f"Another tab changed this first ({rows[0][0]}). Check it, and try again.")

    def _read_value(self, kind: str, key: str) -> str | None:
        rows = self._query("SELECT value FROM entries WHERE kind = ? AND key = ?", kind, key)
        return rows[0][0] if rows else None

    def _query(self, statement: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, parameters).fetchall()

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        with self._lock:
            self._query("BEGIN IMMEDIATE")
            try:
                yield
                self._query("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._query("ROLLBACK")
