"""`dyko evaluate`: few-shot cross-validation of several methods on the same draws."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from dyko.cohort.labels import LabelSource, read_labels
from dyko.core.errors import InputError, format_truncated_list
from dyko.core.files import StrPath
from dyko.core.progress import logger, suppress_logs
from dyko.embedding.config import EmbedOptions
from dyko.embedding.inputs import InputFiles, Preflight
from dyko.embedding.status import ExtractionResult, summarize_failures
from dyko.evaluation.candidates import Candidate, build_candidates
from dyko.evaluation.cohort import load_cohort, load_unlabeled
from dyko.evaluation.design import Design, build_design
from dyko.evaluation.diagnostics import (
    describe_design,
    generate_design_notes,
    generate_patient_notes,
    generate_result_notes,
)
from dyko.evaluation.fitting import FitRunner, FitRunnerConfig
from dyko.evaluation.folds import Shots
from dyko.evaluation.leakage import check_leakage
from dyko.evaluation.metrics import Level
from dyko.evaluation.outputs import validate_output_directory, write_result_files
from dyko.evaluation.results import Results
from dyko.evaluation.schema import REPORT_FILE
from dyko.evaluation.sites import generate_site_warnings
from dyko.evaluation.sources import AnnotationSource, BagCollection, BagInputs, BagSource, LoadedBags
from dyko.evaluation.study import EvaluationConfig, Study
from dyko.evaluation.unlabeled import CohortLinks
from dyko.methods.registry import resolve_method
from dyko.reports.charts import create_figure
from dyko.reports.evaluation_charts import build_chart
from dyko.reports.evaluation_files import get_report_checks, write_report_files
from dyko.reports.methods_paragraph import format_methods_paragraph

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class EvaluationResult:
    """What `evaluate` returns. A notebook displays its main scores.

    Attributes:
        results: The tables: summary, differences, class_scores, by_draw and predictions.
        report: The HTML report, or None without an output directory.
        warnings: Findings that may invalidate the scores.
        notes: What was excluded or assumed.
        failures: The slides that could not be embedded, by id.
        methods_paragraph: A description of the evaluation for a paper, with citations.
    """

    results: Results
    report: Path | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    failures: dict[str, ExtractionResult]
    methods_paragraph: str

    def plot(
        self,
        kind: str = "auc",
        level: Level = "slide",
        *,
        shots: Shots | None = None,
        positive_class: str | None = None,
    ) -> Figure:
        """Draw one of the report's charts.

        Args:
            kind: "roc", "reliability", or a metric such as "auc" or "f1" for its learning curves.
            level: "slide" or "patient".
            shots: The shot count of an ROC or reliability chart. Default: the largest.
            positive_class: The class of an ROC chart. Default: the last.

        Returns:
            A Matplotlib figure.
        """
        return create_figure(build_chart(self.results, kind, level, shots, positive_class))

    def _repr_html_(self) -> str:
        messages = [*(f"Warning: {warning}" for warning in self.warnings), *self.notes]
        return self.results._repr_html_() + "".join(f"<p>{escape(message)}</p>" for message in messages)


def evaluate(
    source: BagCollection,
    labels: LabelSource | Iterable[Any],
    output: StrPath | None = None,
    *,
    annotations: AnnotationSource | None = None,
    unlabeled: BagCollection | None = None,
    overwrite: bool = False,
    **options: Any,
) -> EvaluationResult:
    """Fit and test each method on each draw, and write the tables and the report.

    Finished fits are kept, so a later call resumes, or adds methods on the same draws.

    Args:
        source: The paths that `predict` takes, or bags of shape (tiles, feature_dim) in memory: a
            mapping by slide id, or a list.
        labels: The label table: a path, a DataFrame or a `LabelTable`. Without patients, it may be a mapping
            by slide id, or a list that follows the bags.
        output: The evaluation directory. With None, no file is kept.
        annotations: A directory of GeoJSON files, or tile indices by name: a mapping by slide id, or a list
            that follows the bags. A fit receives only those of its training slides.
        unlabeled: Slides to learn from without labels, in any form of `source`, which they may overlap. A
            fit receives none from its test or validation patients, or from a held-out group.
        overwrite: Whether to fit the methods again, and to replace conflicting results and files.
        **options: The fields of `EmbedOptions`, and the following.
            methods: Method names, or "all". Default: dyko, probe and simpleshot.
            shots: Numbers of training patients per class, or "all". The default depends on the cohort.
            folds: The number of folds. Default: up to 4, or leave-pair-out for a small cohort.
            repeats: The number of repeats. Default: 3, or 1 with `splits`.
            hold_out: A column, such as "site", whose groups are never split between training and test.
            splits: A split file, or a directory of them, to use instead of folds.
            validation: Additional patients per class for early stopping, or "all" of those in `splits`.
            seed: The seed of the draws and the fits.
            settings: Values by setting name, for every method that has the setting.
            sweep: Lists of values by setting name, "task" or "concepts". Every combination is evaluated.
            task: A task file, or a preset's name.
            concepts: A concept bank file.
            text: Whether methods may use the encoder's text tower.
            suggest: Whether to add each method with training slides that `select_bags` chooses.
            tag: A suffix that distinguishes these results from others in `output`.
            reference: The method that the others are compared with. Default: dyko, or the first.
            max_draws: The number of draws to run for each shot count. Default: all.
            jobs: The number of processes. By default a pool starts only if the fits are slow.

    Returns:
        The tables, the report's path, the warnings and notes, and the slides that could not be embedded.
    """
    for name in ("methods", "shots"):
        if isinstance(options.get(name), str | int):
            options[name] = [options[name]]
    embed_values = {name: options.pop(name) for name in EmbedOptions.model_fields if name in options}
    embed_options = EmbedOptions.parse(embed_values, "dyko evaluate")
    config = EvaluationConfig.parse(options, "dyko evaluate")
    candidates = build_candidates(config)
    if unlabeled is not None and not any(
        resolve_method(item.method)[0].uses_unlabeled for item in candidates
    ):
        raise InputError("None of `methods` learns from unlabeled slides. Add dyko, or omit `unlabeled`.")
    output_directory = None if output is None else Path(output).expanduser()
    if output_directory:
        validate_output_directory(output_directory, get_report_checks(output_directory), overwrite)
    inputs = BagInputs(source)
    unlabeled_inputs = None if unlabeled is None else BagInputs(unlabeled, id_prefix="unlabeled")
    table = inputs.create_label_table(labels)
    slide_labels = read_labels(table, inputs.slide_ids)
    design = build_design(slide_labels, config)  # refuses an impossible design before any slide is embedded
    max_shots = max((shots for shots in design.draws if shots != "all"), default=0)
    if config.suggest and not max_shots:
        raise InputError("`suggest` needs a budget of labels. Set `shots` to one or more numbers.")
    notes = []
    if unlabeled is None and (unlabeled_ids := slide_labels.unlabeled_ids):
        notes.append(
            f"Excluded unlabeled slides ({len(unlabeled_ids)}): {format_truncated_list(unlabeled_ids, 3)}."
        )
    if inputs.files and inputs.files.are_slides:
        _run_preflight(inputs.files.select(design.slides), embed_options, design, config.seed, candidates)

    cohort = load_cohort(inputs, table, slide_labels, design, config, embed_options, candidates)
    design, loaded = cohort.design, cohort.loaded
    marks = {} if annotations is None else inputs.load_marks(annotations, loaded.sources)
    pool = LoadedBags()
    links: dict[str, CohortLinks] = {}
    if unlabeled_inputs:
        pool, links = load_unlabeled(unlabeled_inputs, cohort, config.hold_out, embed_options)
    notes += [*generate_patient_notes(cohort.labels), *generate_design_notes(design)]
    _log_messages(notes=[*describe_design(design, config), *notes])
    runner_config = FitRunnerConfig(
        loaded.sources,
        design.slides,
        embed_options.encoder,
        embed_options.device,
        config.seed,
        max_shots,
        marks,
        pool.sources,
        links,
    )
    runner = FitRunner(runner_config, loaded.bags, pool.bags)
    with nullcontext(output_directory) if output_directory else TemporaryDirectory() as directory:
        study = Study(Path(directory), design, config, overwrite)
        skip_notes = study.run_missing_fits(runner, candidates, embed_options.scheduler)
        results = study.load_results()

    site_warnings = list(generate_site_warnings(cohort.labels, config.hold_out))
    result_notes = [*skip_notes, *generate_result_notes(results)]
    _log_messages(result_notes, site_warnings)
    warnings, notes = [*loaded.warnings, *pool.warnings, *site_warnings], notes + result_notes
    paragraph, report_path = format_methods_paragraph(study, results), None
    if output_directory:
        report_path = output_directory / REPORT_FILE
        write_result_files(output_directory, results)
        write_report_files(output_directory, study, results, warnings, notes, paragraph)
        study.store.prune_fits()
    failures = loaded.failures | pool.failures
    return EvaluationResult(results, report_path, tuple(warnings), tuple(notes), failures, paragraph)


def _run_preflight(
    slides: InputFiles, options: EmbedOptions, design: Design, seed: int, candidates: list[Candidate]
) -> None:
    """Refuse leakage and unsupported `candidates` before all `slides` are embedded."""
    preflight = Preflight(slides, options)
    if preflight.failures and preflight.fingerprints:
        causes = summarize_failures(preflight.failures, slides.files)
        _log_messages(warnings=[f"Will be excluded. {cause}" for cause in causes])
    check_leakage(preflight.fingerprints, design.slides, candidates)
    if sources := dict[str, BagSource](preflight.embed_smallest_slide().files):
        with suppress_logs():
            config = FitRunnerConfig(sources, design.slides, options.encoder, options.device, seed)
            FitRunner(config).select_supported(candidates)


def _log_messages(notes: Iterable[str] = (), warnings: Iterable[str] = ()) -> None:
    for note in notes:
        logger.info("%s", note)
    for warning in warnings:
        logger.warning("%s", warning)
