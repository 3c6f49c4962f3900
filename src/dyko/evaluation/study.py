"""One run on an evaluation directory: run the missing fits and load all results."""

import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from pydantic import PositiveInt

from dyko.core.progress import logger, track_progress
from dyko.evaluation.candidates import Candidate, SweepConfig, describe_algorithm
from dyko.evaluation.design import Design, DesignConfig
from dyko.evaluation.fitting import FitJob, FitRunner, run_fits
from dyko.evaluation.results import Results
from dyko.evaluation.schema import (
    EntryIdentity,
    ManifestEntry,
    compute_design_identity,
    compute_files_digest,
    compute_json_digest,
    compute_task_digest,
)
from dyko.evaluation.store import FitStore
from dyko.methods.registry import resolve_method


class EvaluationConfig(DesignConfig, SweepConfig):
    jobs: PositiveInt | None = None  # processes; None starts a pool only if the fits are slow
    max_draws: PositiveInt | None = None  # for each shot count; a later run can add the rest
    reference: str | None = None  # the entry that the others are compared with; default: dyko, or the first


class Study:
    def __init__(
        self, output_directory: Path, design: Design, config: EvaluationConfig, overwrite: bool
    ) -> None:
        """Open `output_directory`. Unless `overwrite` is set, one with other draws is refused."""
        self.design, self.config, self.store = design, config, FitStore(output_directory)
        self.entries: dict[str, ManifestEntry] = {}
        self._overwrite = overwrite
        self._identity = compute_design_identity(design.slides.values(), design.draws, config.seed)
        if not overwrite:
            self.store.check_design(self._identity)

    def run_missing_fits(
        self, runner: FitRunner, candidates: Sequence[Candidate], scheduler: str | None
    ) -> list[str]:
        """Run the fits of `candidates` that the store lacks, and return why any candidate was skipped."""
        candidates, skip_notes = runner.select_supported(candidates)
        identities = list(self._identify_candidates(runner, candidates))
        self.entries = self.store.register_entries(self._identity, identities, self._overwrite).entries
        draws, jobs = self.design.list_draws(self.config.max_draws), []
        for candidate in candidates:
            finished = self.store.read_fits(self.entries[candidate.name], draws)
            jobs += [FitJob(candidate, draw) for draw in draws if draw not in finished]
        if len(jobs) < (fit_count := len(candidates) * len(draws)):
            logger.info("Resuming: %d of %d fits are done.", fit_count - len(jobs), fit_count)
        completed = run_fits(runner, jobs, self.config.jobs, scheduler)
        for (candidate, draw), result in track_progress(completed, "Fitting", len(jobs)):
            self.store.write_fit(self.entries[candidate.name], draw, result)
        return skip_notes

    def load_results(self) -> Results:
        """Return the results of every entry in the directory, including those of concurrent runs."""
        if (manifest := self.store.read_manifest()) and manifest.design == self._identity:
            self.entries = manifest.entries
        draws = self.design.list_draws()
        fits = {
            name: finished
            for name, entry in self.entries.items()
            if (finished := self.store.read_fits(entry, draws))
        }
        requested = self.config.reference
        reference = next(name for name in (requested, "dyko", *fits) if name in fits)
        if requested not in (None, reference):
            logger.warning("There are no results for %s, so the reference is %s.", requested, reference)
        return Results(self.design, fits, reference)

    def _identify_candidates(
        self, runner: FitRunner, candidates: Sequence[Candidate]
    ) -> Iterator[tuple[Candidate, EntryIdentity]]:
        features_digest = compute_files_digest(runner.config.sources.values())
        marks, unlabeled = runner.config.marks, runner.config.unlabeled_sources
        marks_text = f"{len(marks)} slides {compute_json_digest(marks)}" if marks else ""
        links = [
            [sorted(link.patients), sorted(link.groups)] for link in runner.config.unlabeled_links.values()
        ]
        unlabeled_digest = compute_json_digest([compute_files_digest(unlabeled.values()), links])
        unlabeled_text = f"{len(unlabeled)} slides {unlabeled_digest}" if unlabeled else ""
        for candidate in candidates:
            task, bank_path = candidate.task, candidate.concepts
            identity = EntryIdentity(
                settings_json=json.dumps(candidate.settings),
                task=f"{candidate.task_name} {compute_task_digest(task)}" if task else "",
                concepts=f"{bank_path.name} {compute_files_digest([bank_path])}" if bank_path else "",
                text="" if candidate.text else "off",
                tag=self.config.tag,
                encoder=runner.origin.encoder or "unknown",
                features_digest=features_digest,
                package_version=version("dyko"),
                algorithm=describe_algorithm(candidate, self.design.list_draws()),
                annotations=marks_text,
                unlabeled=unlabeled_text if resolve_method(candidate.method)[0].uses_unlabeled else "",
                origin=runner.origin,
            )
            yield candidate, identity
