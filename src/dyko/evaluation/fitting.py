"""Fitting candidates on draws: in this process, in a process pool, or on a Dask cluster."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from joblib import Parallel, cpu_count, delayed

from dyko.classifier.estimator import Classifier
from dyko.classifier.inputs import CachedBag, merge_bag_origins
from dyko.classifier.method_support import UnsupportedMethodError, compute_model_dims
from dyko.core.devices import select_device
from dyko.core.errors import InputError
from dyko.core.progress import suppress_logs
from dyko.embedding.cluster import connect_client
from dyko.encoders.registry import find_registered_encoder, get_registered_encoders, register_encoder_spec
from dyko.evaluation.candidates import Candidate, get_algorithm_id
from dyko.evaluation.folds import Draw, LabeledSlide
from dyko.evaluation.schema import FitResult, derive_fit_seed
from dyko.evaluation.sources import BagSource, LoadedBags, Marks, read_bags
from dyko.evaluation.unlabeled import CohortLinks, select_unlabeled
from dyko.knowledge.grounding import Knowledge
from dyko.methods.registry import get_registered_methods, register_method, resolve_method

MAX_DIAGNOSTIC_BAG_COUNT = 16
MIN_PARALLEL_SECONDS = 30  # of remaining work, below which a process pool is not worth starting
POOL_MEMORY_BYTES, PROCESS_OVERHEAD_BYTES = 8 * 2**30, 2**30


class FitJob(NamedTuple):
    candidate: Candidate
    draw: Draw


type CompletedFit = tuple[FitJob, FitResult]


@dataclass(frozen=True)
class FitRunnerConfig:
    """Everything that another process needs to create its own `FitRunner`."""

    sources: dict[str, BagSource]
    slides: dict[str, LabeledSlide]
    encoder: str | None
    device: str | None
    seed: int
    max_shots: int = 0  # of the design, apart from "all"
    marks: dict[str, Marks] = field(default_factory=dict)
    unlabeled_sources: dict[str, BagSource] = field(default_factory=dict)
    unlabeled_links: dict[str, CohortLinks] = field(default_factory=dict)


class FitRunner:
    """Runs fits in one process. They share the bags and the knowledge, which are loaded once."""

    def __init__(
        self,
        config: FitRunnerConfig,
        bags: dict[str, CachedBag] | None = None,
        unlabeled_bags: dict[str, CachedBag] | None = None,
    ) -> None:
        """Read the sources of `config`, unless `bags` and `unlabeled_bags` hold them already."""
        self.config = config
        self._classes = sorted({slide.label for slide in config.slides.values()})
        self.bags = bags or read_bags(config.sources, config.device)
        self.unlabeled_bags = unlabeled_bags or read_bags(
            config.unlabeled_sources, config.device, LoadedBags(config.sources, self.bags)
        )
        self.origin = merge_bag_origins(self.bags.values(), config.encoder)
        self._knowledge_cache: dict[object, Knowledge] = {}
        self._labeling_orders: dict[tuple[str, ...], list[str]] = {}  # by training pool

    def select_supported(self, candidates: Sequence[Candidate]) -> tuple[list[Candidate], list[str]]:
        """Return the `candidates` that the features support, and the reasons for skipping the others."""
        reasons = [self._find_skip_reason(candidate) for candidate in candidates]
        notes = list(dict.fromkeys(filter(None, reasons)))
        if all(reasons):
            raise InputError("\n".join(["These features support none of the methods.", *notes]))
        return [candidate for candidate, reason in zip(candidates, reasons, strict=True) if not reason], notes

    def run_fit(self, candidate: Candidate, draw: Draw) -> FitResult:
        """Fit `candidate` on the training slides of `draw`, and predict its test slides."""
        knowledge, start_time = self._get_knowledge(candidate), time.perf_counter()
        model = self._create_classifier(candidate, derive_fit_seed(self.config.seed, draw))
        with suppress_logs():  # each of hundreds of fits would repeat the same notes
            if candidate.is_suggested:
                draw = replace(draw, train=self._suggest_training_slides(draw))
            bags, labels = self._get_labeled_bags(draw.train)
            marks = [self.config.marks.get(slide_id) for slide_id in draw.train]
            unlabeled_ids = []
            if resolve_method(candidate.method)[0].uses_unlabeled:
                unlabeled_ids = select_unlabeled(self.config.unlabeled_links, self.config.slides, draw)
            model.fit(
                bags,
                labels,
                annotations=marks if any(marks) else None,
                unlabeled=[self.unlabeled_bags[slide_id] for slide_id in unlabeled_ids] or None,
                patients=[self.config.slides[slide_id].patient for slide_id in draw.train],
                validation=self._get_labeled_bags(draw.validation) if draw.validation else None,
                knowledge=knowledge,
            )
            probabilities = model.predict_proba([self.bags[slide_id] for slide_id in draw.test])
            diagnostics = model.compute_diagnostics(bags[:MAX_DIAGNOSTIC_BAG_COUNT])
        return FitResult(
            probabilities=probabilities.tolist(),
            seconds=time.perf_counter() - start_time,
            diagnostics=diagnostics,
            focal_classes=tuple(model.state_.method.focal_classes),
            unlabeled_count=len(unlabeled_ids),
            suggested_ids=draw.train if candidate.is_suggested else None,
        )

    def _suggest_training_slides(self, draw: Draw) -> tuple[str, ...]:
        """Return the slides of as many suggested patients as `draw` has random ones."""
        from dyko.evaluation.simulation import select_labeled_slides, simulate_labeling  # slow to import

        if draw.shots == "all":
            return draw.train
        pool, class_count = [self.config.slides[slide_id] for slide_id in draw.pool], len(self._classes)
        if draw.pool not in self._labeling_orders:
            max_count = self.config.max_shots * class_count
            self._labeling_orders[draw.pool] = simulate_labeling(pool, self.bags, max_count)
        return select_labeled_slides(pool, self._labeling_orders[draw.pool], draw.shots * class_count)

    def _find_skip_reason(self, candidate: Candidate) -> str | None:
        try:
            knowledge = self._get_knowledge(candidate)
        except UnsupportedMethodError as error:
            return f"Skipped: {error}"
        method_class, settings = resolve_method(candidate.method, candidate.settings)
        feature_dim = next(iter(self.bags.values())).feature_dim
        try:
            method_class.create(compute_model_dims(knowledge, feature_dim, len(self._classes)), settings)
        except InputError as error:
            return f"Skipped {candidate.name}: {error}"
        return None

    def _get_knowledge(self, candidate: Candidate) -> Knowledge:
        method_class, _ = resolve_method(candidate.method)
        requirements = method_class.text_requirement, method_class.uses_bank
        key = (*requirements, candidate.text, candidate.concepts, repr(candidate.task))
        if key not in self._knowledge_cache:
            model = self._create_classifier(candidate, seed=0)
            self._knowledge_cache[key] = model.resolve_knowledge(list(self.bags.values()), self._classes)
        return self._knowledge_cache[key]

    def _get_labeled_bags(self, slide_ids: Sequence[str]) -> tuple[list[CachedBag], list[str]]:
        labels = [self.config.slides[slide_id].label for slide_id in slide_ids]
        return [self.bags[slide_id] for slide_id in slide_ids], labels

    def _create_classifier(self, candidate: Candidate, seed: int) -> Classifier:
        return Classifier(
            candidate.method,
            seed=seed,
            task=candidate.task,
            concepts=candidate.concepts,
            encoder=self.config.encoder,
            text=candidate.text,
            device=self.config.device,
            **candidate.overrides,
        )


def run_fits(
    runner: FitRunner, jobs: Sequence[FitJob], process_count: int | None, scheduler: str | None
) -> Iterator[CompletedFit]:
    """Yield `jobs` with their results, in order of completion.

    Without a `scheduler` or a `process_count`, fits run serially until their duration justifies a pool.
    """
    pending = deque(jobs)
    worker_count = process_count or _choose_worker_count(runner)
    if not scheduler and (worker_count == 1 or process_count is None):
        durations: list[float] = []
        while pending and (worker_count == 1 or not _should_parallelize(durations, len(pending))):
            job = pending.popleft()
            result = runner.run_fit(*job)
            durations.append(result.seconds)
            yield job, result
    if not pending:
        return
    registrations = _collect_plugin_registrations(runner, pending)
    run_job = partial(
        _run_worker_job, run_id=uuid.uuid4().hex, config=runner.config, registrations=registrations
    )
    if scheduler:
        yield from _run_on_cluster(run_job, list(pending), scheduler)
    else:
        parallel = Parallel(min(worker_count, len(pending)), return_as="generator_unordered", batch_size=1)
        yield from parallel(map(delayed(run_job), pending))


def _collect_plugin_registrations(runner: FitRunner, jobs: Iterable[FitJob]) -> list[Callable[[], None]]:
    """Return the calls that register this process's plug-ins in a worker, as far as `jobs` use them."""
    methods = {job.candidate.method for job in jobs}
    registrations: list[Callable[[], None]] = [
        partial(register_method, name, method_class)
        for name, method_class in get_registered_methods().items()
        if name in methods
    ]
    spec = find_registered_encoder(runner.origin.encoder) if runner.origin.encoder else None
    if spec and spec in get_registered_encoders():
        registrations.append(partial(register_encoder_spec, spec))
    return registrations


def _choose_worker_count(runner: FitRunner) -> int:
    """Return how many copies of the bags of `runner` fit in memory. One process saturates a GPU."""
    sources = [*runner.config.sources.values(), *runner.config.unlabeled_sources.values()]
    is_in_memory = not all(isinstance(source, Path) for source in sources)  # every job would carry a copy
    if is_in_memory or select_device(runner.config.device).type != "cpu":
        return 1
    bags = {*runner.bags.values(), *runner.unlabeled_bags.values()}
    process_bytes = PROCESS_OVERHEAD_BYTES + sum(bag.resident_bytes for bag in bags)
    return int(max(1, min(cpu_count(), POOL_MEMORY_BYTES // process_bytes)))


def _should_parallelize(durations: Sequence[float], pending_count: int) -> bool:
    """Extrapolate from the shorter of the last two `durations`: a method's first fit includes its imports."""
    return len(durations) >= 2 and min(durations[-2:]) * pending_count > MIN_PARALLEL_SECONDS


def _run_on_cluster(
    run_job: Callable[[FitJob], CompletedFit], jobs: Sequence[FitJob], address: str
) -> Iterator[CompletedFit]:
    with connect_client(address) as client:
        from distributed import as_completed

        for future in as_completed(client.map(run_job, jobs, pure=False), loop=client.loop):
            try:
                completed = future.result()
            except Exception as error:
                raise InputError(
                    f"A fit failed on the cluster ({error!r}). Its workers need this version of dyko, the "
                    "modules of any plug-in, and the features at the same paths. Finished fits are kept."
                ) from error
            yield completed
        client.run(_clear_worker_runners)


# The state of a worker process. Its threads share one runner and the logger's level, so they take the lock.
_worker_lock = threading.Lock()
_worker_runners: dict[str, FitRunner] = {}


def _run_worker_job(
    job: FitJob, run_id: str, config: FitRunnerConfig, registrations: Iterable[Callable[[], None]]
) -> CompletedFit:
    with _worker_lock, suppress_logs():
        for register_plugin in registrations:
            register_plugin()
        method, expected = job.candidate.method, job.candidate.algorithm
        if (algorithm := get_algorithm_id(method)) != expected:
            raise InputError(f"A worker has algorithm {algorithm} of {method}, expected {expected}.")
        if run_id not in _worker_runners:
            _clear_worker_runners()
            _worker_runners[run_id] = FitRunner(config)
        return job, _worker_runners[run_id].run_fit(*job)


def _clear_worker_runners() -> None:
    _worker_runners.clear()
