"""The finished fits in an evaluation directory. Any number of runs can add fits on the same draws."""

import json
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import atomic_write
from dyko.core.progress import logger
from dyko.core.records import StoredRecord
from dyko.evaluation.candidates import Candidate
from dyko.evaluation.folds import Draw
from dyko.evaluation.schema import (
    ENTRY_DIRECTORY_GLOB,
    FITS_DIRECTORY,
    LOCK_FILE,
    MANIFEST_FILE,
    SCHEMA_VERSION,
    DesignIdentity,
    EntryIdentity,
    FitResult,
    Manifest,
    ManifestEntry,
    ManifestVersion,
    format_fit_file_name,
    format_superseded_name,
)


class FitStore:
    def __init__(self, output_directory: Path) -> None:
        self._output_directory, self._directory = output_directory, output_directory / FITS_DIRECTORY
        self.manifest_path = self._directory / MANIFEST_FILE
        self._lock = FileLock(self._directory / LOCK_FILE)

    def read_manifest(self) -> Manifest | None:
        """Return the manifest, or None if it is missing or invalid. A newer schema version is refused."""
        try:
            content = self.manifest_path.read_bytes()
            if (version := ManifestVersion.model_validate_json(content).version) > SCHEMA_VERSION:
                raise InputError(
                    f"{self.manifest_path} has schema version {version}, and this release reads up to "
                    f"{SCHEMA_VERSION}. Upgrade dyko, or choose another `output`."
                )
            return Manifest.model_validate_json(content)
        except FileNotFoundError, NotADirectoryError, ValidationError:
            return None

    def check_design(self, design: DesignIdentity) -> None:
        """Refuse `design` if the directory holds fits on other draws."""
        if (manifest := self.read_manifest()) and manifest.design != design:
            changed_keys = _find_changed_keys(manifest.design.model_dump(), design.model_dump())
            raise InputError(
                f"{self._output_directory} holds an evaluation that differs in its "
                f"{format_truncated_list(changed_keys)}. Choose another `output`, or set `overwrite` to "
                "start again."
            )

    def register_entries(
        self, design: DesignIdentity, identities: Iterable[tuple[Candidate, EntryIdentity]], overwrite: bool
    ) -> Manifest:
        """Give each candidate an entry in the manifest, and return the manifest.

        With `overwrite` the entry is always new. The fits that it replaces stay until `prune_fits`.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if not overwrite:
                self.check_design(design)
            previous = self.read_manifest()
            entries = dict(previous.entries) if previous and previous.design == design else {}
            renamed: dict[str, str] = {}
            for candidate, identity in identities:
                if not overwrite:
                    renamed |= _separate_algorithms(entries, candidate.name, identity.algorithm)
                conflicts = _find_conflicts(entries, candidate, identity)
                if conflicts and not overwrite:
                    raise InputError(
                        f"{self._output_directory} holds results of {format_truncated_list(conflicts)} that "
                        f"differ in their {format_truncated_list(sorted(set(conflicts.values())))}. Set "
                        "`tag` to add the new results under another name, or `overwrite` to replace them."
                    )
                entries = {name: entry for name, entry in entries.items() if name not in conflicts}
                if overwrite or candidate.name not in entries:
                    entries[candidate.name] = ManifestEntry(directory=uuid.uuid4().hex, identity=identity)
            manifest = Manifest(design=design, entries=entries)
            _write_json(self.manifest_path, manifest)
        for name, new_name in renamed.items():
            logger.warning(
                "The algorithm of %s has changed. Its earlier fits are kept as %s.", name, new_name
            )
        return manifest

    def write_fit(self, entry: ManifestEntry, draw: Draw, result: FitResult) -> None:
        _write_json(self._get_fit_path(entry, draw), result)

    def read_fits(self, entry: ManifestEntry, draws: Iterable[Draw]) -> dict[Draw, FitResult]:
        """Return the finished fits of `entry` on `draws`. A corrupt file counts as unfinished."""
        fits = {}
        for draw in draws:
            try:
                fits[draw] = FitResult.model_validate_json(self._get_fit_path(entry, draw).read_bytes())
            except FileNotFoundError, ValidationError:
                continue
        return fits

    def count_fits(self, entry: ManifestEntry) -> dict[str, int]:
        """Count the stored fits of `entry` by their shots, which start each file's name."""
        files = (self._directory / entry.directory).glob("*-*-*.json")
        counts = Counter(file.name.partition("-")[0] for file in files)
        return dict(sorted(counts.items(), key=lambda item: (item[0] == "all", len(item[0]), item[0])))

    def prune_fits(self) -> None:
        """Delete the fit directories that the manifest no longer lists."""
        with self._lock:
            if manifest := self.read_manifest():
                listed = {entry.directory for entry in manifest.entries.values()}
                for directory in self._directory.glob(ENTRY_DIRECTORY_GLOB):
                    if directory.name not in listed:
                        shutil.rmtree(directory)

    def _get_fit_path(self, entry: ManifestEntry, draw: Draw) -> Path:
        return self._directory / entry.directory / format_fit_file_name(draw)


def _separate_algorithms(entries: dict[str, ManifestEntry], name: str, algorithm: str) -> dict[str, str]:
    """Reserve `name` in `entries` for the fits of `algorithm`, and return the entry that this renames."""
    renamed = {}
    if name in entries and (stored_algorithm := entries[name].identity.algorithm) != algorithm:
        renamed[name] = format_superseded_name(name, stored_algorithm)
        entries[renamed[name]] = entries.pop(name)
    if name not in entries and (superseded_name := format_superseded_name(name, algorithm)) in entries:
        entries[name] = entries.pop(superseded_name)
    return renamed


def _find_conflicts(
    entries: Mapping[str, ManifestEntry], candidate: Candidate, identity: EntryIdentity
) -> dict[str, str]:
    """Map the `entries` that conflict with `identity` to what differs.

    One name has one identity, and one tag has one set of features.
    """
    conflicts = {
        name: "features"
        for name, entry in entries.items()
        if entry.identity.tag == identity.tag and entry.identity.features_digest != identity.features_digest
    }
    if candidate.name in entries:
        stored = entries[candidate.name].identity
        # Within one algorithm, a setting that is newer than the stored fits had its default value in them.
        stored_settings = candidate.default_settings | json.loads(stored.settings_json)
        stored_values, values = (
            record.model_dump(exclude={"settings_json", "package_version", "origin"})
            for record in (stored, identity)
        )
        changed_keys = _find_changed_keys(stored_values, values)
        if changed_settings := _find_changed_keys(stored_settings, candidate.settings):
            changed_keys.insert(0, f"settings ({format_truncated_list(changed_settings)})")
        if changed_keys:
            conflicts[candidate.name] = format_truncated_list(changed_keys)
    return conflicts


def _find_changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]


def _write_json(path: Path, record: StoredRecord) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(record.model_dump_json(), encoding="utf-8")
