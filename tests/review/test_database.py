import sqlite3
from contextlib import closing

import pytest

from dyko import InputError
from dyko.server import database
from dyko.server.database import Client, ConflictError
from dyko.server.project import DATABASE_FILE_NAME, Project

CLIENT = Client("tab", 0)
# Entries as schema version 1 stores them. Every later version must open these.
VERSION_1_ENTRIES = [
    ("class", "tumor", '{"index":0,"description":"Crowded nuclei"}'),
    ("label", "a", '{"name":"tumor","source":"suggested"}'),
    (
        "mark",
        "1",
        '{"slide_id":"a","name":"ink","geometry":{"type":"MultiPoint","coordinates":[[1.0,2.0]]},"is_pattern":true}',
    ),
    ("patient", "b", '{"patient_id":"p"}'),
    ("test", "b", "{}"),
]


def execute_script(directory, script, rows=()):
    with closing(sqlite3.connect(directory / DATABASE_FILE_NAME, autocommit=True)) as connection:
        connection.executescript(script)
        for row in rows:
            connection.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
        return connection.execute("PRAGMA user_version").fetchone()[0]


def write_version_1(directory):
    execute_script(directory, f"{database.MIGRATIONS[0]}; PRAGMA user_version = 1", VERSION_1_ENTRIES)


def test_version_1_opens_through_the_migration_chain(tmp_path, monkeypatch):
    write_version_1(tmp_path)
    scripts = ("CREATE TABLE notes (text TEXT)", "ALTER TABLE notes ADD author TEXT")
    monkeypatch.setattr(database, "MIGRATIONS", (*database.MIGRATIONS, *scripts))
    with closing(Project(tmp_path)) as project:
        snapshot = project.snapshot
    assert execute_script(tmp_path, "SELECT author FROM notes") == len(database.MIGRATIONS)
    assert snapshot.classes["tumor"].description == "Crowded nuclei"
    assert (snapshot.labels["a"].name, snapshot.labels["a"].source) == ("tumor", "suggested")
    assert snapshot.marks["1"].geometry.coordinates == [(1, 2)]
    assert snapshot.marks["1"].is_pattern
    assert (snapshot.get_patient_id("b"), snapshot.is_held_out("b")) == ("p", True)


def test_failed_migration_changes_nothing(tmp_path, monkeypatch):
    write_version_1(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", (database.MIGRATIONS[0], "DELETE FROM entries; SELECT missing"))
        with pytest.raises(InputError, match="cannot be opened"):
            Project(tmp_path)
    with closing(Project(tmp_path)) as project:
        assert list(project.snapshot.labels) == ["a"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{database.MIGRATIONS[0]}; PRAGMA user_version = 999", "schema version 999"),
        ("CREATE TABLE other (value)", "another program's"),
    ],
    ids=["newer", "foreign"],
)
def test_unknown_database_is_refused_and_kept(tmp_path, script, message):
    execute_script(tmp_path, script)
    content = (tmp_path / DATABASE_FILE_NAME).read_bytes()
    with pytest.raises(InputError, match=message):
        Project(tmp_path)
    assert (tmp_path / DATABASE_FILE_NAME).read_bytes() == content


def test_directory_with_other_files_or_another_server_is_refused(tmp_path):
    with closing(Project(tmp_path / "project")), pytest.raises(InputError, match="open in another"):
        Project(tmp_path / "project")
    with pytest.raises(InputError, match="contains other files"):
        Project(tmp_path)


def test_conflicting_change_is_rolled_back_whole(tmp_path):
    with closing(Project(tmp_path)) as project:
        project.import_labels(CLIENT, {"b": "x"}, {})
        with pytest.raises(ConflictError):
            project.import_labels(Client("other tab", 0), {"a": "y", "b": "y"}, {})
    with closing(Project(tmp_path)) as project:
        assert (list(project.snapshot.labels), list(project.snapshot.classes)) == (["b"], ["x"])
        assert project.snapshot.revision == 1


def test_undo_cannot_orphan_a_label_or_discard_a_later_change(tmp_path):
    with closing(Project(tmp_path)) as project:
        added_class = project.save_class(CLIENT, "x", "")
        project.save_class(CLIENT, "y", "")
        first_label = project.set_label(CLIENT, "a", "x", "blinded")
        with pytest.raises(ConflictError, match="labeled x"):
            project.revert_change(CLIENT, added_class.revision)
        project.set_label(CLIENT, "a", "y", "blinded")
        with pytest.raises(ConflictError, match="later change"):
            project.revert_change(CLIENT, first_label.revision)


@pytest.mark.parametrize("name", ["", "  ", "NA", "Ignore*", "TUMOR", "a\0b", "x" * 201])
def test_name_that_a_table_could_not_hold_is_no_class(tmp_path, name):
    with closing(Project(tmp_path)) as project:
        project.save_class(CLIENT, "tumor", "")
        with pytest.raises(InputError):
            project.save_class(CLIENT, name, "")
        assert list(project.snapshot.classes) == ["tumor"]
