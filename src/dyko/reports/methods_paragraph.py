"""The methods paragraph of an evaluation, written from its design and its recorded entries."""

from collections import defaultdict
from collections.abc import Iterator

from dyko.evaluation.bootstrap import REPLICATE_COUNT
from dyko.evaluation.design import Design, DesignConfig
from dyko.evaluation.folds import count_patients_by_class
from dyko.evaluation.results import Results
from dyko.evaluation.schema import EntryIdentity
from dyko.evaluation.study import Study

DYKO_CITATION = (
    "“Universal-to-Specific: Dynamic Knowledge-Guided Multiple Instance Learning for Few-Shot Whole Slide "
    "Image Classification”, CVPR 2026"
)
METHOD_DESCRIPTIONS = {
    "dyko": f"a variant of DyKo, which is from {DYKO_CITATION}",
    "dyko-paper": f"the published form of DyKo; {DYKO_CITATION}",
    "probe": "logistic regression on the standardized mean of the tile features",
    "simpleshot": "SimpleShot; Wang et al., 2019",
    "abmil": "gated ABMIL; Ilse et al., ICML 2018",
    "clam": "CLAM-SB; Lu et al., Nature Biomedical Engineering, 2021",
    "transmil": "TransMIL; Shao et al., NeurIPS 2021",
    "dsmil": "DSMIL; Li et al., CVPR 2021",
    "rrtmil": "RRT-MIL; Tang et al., CVPR 2024",
    "wikg": "WiKG; Li et al., CVPR 2024",
    "mico": "MiCo; Li et al., MICCAI 2025",
    "top": "TOP; Qu et al., NeurIPS 2023",
    "vila-mil": "ViLa-MIL; Shi et al., CVPR 2024",
    "focus": "FOCUS; Guo et al., CVPR 2025",
    "conceppath": "ConcepPath; Zhao et al., npj Digital Medicine, 2024",
    "tqx": "TQx; Nguyen et al., MICCAI 2024",
    "mi-zero": "MI-Zero; Lu et al., CVPR 2023",
}


def format_methods_paragraph(study: Study, results: Results) -> str:
    """Describe the cohort, features, methods, design and statistics behind `results`."""
    identities = {name: study.entries[name].identity for name in results.fits}
    versions = _join_words(sorted({identity.package_version for identity in identities.values()}))
    sentences = [
        _describe_cohort(results.design),
        f"We evaluated {_join_words(list(_describe_methods(list(identities))))}, as implemented in the dyko "
        f"package, version {versions}.",
        *_describe_inputs(identities),
        *_describe_draws(results, study.config),
        *_describe_statistics(results, study.config),
    ]
    return " ".join(sentences)


def _describe_cohort(design: Design) -> str:
    slides = design.slides.values()
    counts = count_patients_by_class(slides)
    classes = _join_words([f"{counts[label]} with {label}" for label in design.classes])
    patient_count = len({slide.patient for slide in slides})
    return f"The cohort had {len(slides)} slides from {patient_count} patients ({classes})."


def _describe_methods(names: list[str]) -> Iterator[str]:
    """Yield each of `names`, with a citation where its method is first mentioned."""
    descriptions = dict(METHOD_DESCRIPTIONS)
    for name in names:
        description = descriptions.pop(name.split()[0], None)
        yield f"{name} ({description})" if description else name


def _describe_inputs(identities: dict[str, EntryIdentity]) -> Iterator[str]:
    """Yield a sentence for each input, whose subject is the entries that share it."""
    names_by_predicate = defaultdict(list)
    for name, identity in identities.items():
        for predicate in _list_inputs(identity):
            names_by_predicate[predicate].append(name)
    for predicate, names in names_by_predicate.items():
        subject = "All fits" if len(names) == len(identities) else f"The fits of {_join_words(names)}"
        yield f"{subject} {predicate}."


def _list_inputs(identity: EntryIdentity) -> Iterator[str]:
    origin, details = identity.origin, []
    if origin:
        facts = {
            "revision {}": origin.revision,
            "tiles of {:g} µm": origin.tile_um,
            "{} pixels a side": origin.tile_px,
            "at most {} tiles per slide": origin.max_tiles,
        }
        details = [template.format(value) for template, value in facts.items() if value]
    encoder = "an unrecorded encoder" if identity.encoder == "unknown" else f"the encoder {identity.encoder}"
    yield f"used tile features from {encoder}" + (f" ({', '.join(details)})" if details else "")
    if identity.task:
        yield f"used the class descriptions of the task {_strip_digest(identity.task)}"
    if identity.concepts:
        yield f"used the concept bank {_strip_digest(identity.concepts)}"
    if identity.annotations:
        yield (
            "received the annotations of their own training slides, out of "
            f"{_strip_digest(identity.annotations)} with annotations"
        )
    if identity.unlabeled:
        yield (
            f"also learned from a pool of {_strip_digest(identity.unlabeled)} without their labels, from "
            "which the test patients and any held-out groups were removed"
        )


def _describe_draws(results: Results, config: DesignConfig) -> Iterator[str]:
    design = results.design
    draws = next(iter(design.draws.values()))
    fold_count, repeat_count = len({draw.fold for draw in draws}), len({draw.repeat for draw in draws})
    repeats = f", repeated {repeat_count} times" if repeat_count > 1 else ""
    scheme = {
        "pairs": f"leave-pair-out cross-validation over {fold_count} pairs of patients",
        "folds": f"stratified {fold_count}-fold cross-validation grouped by {config.hold_out or 'patient'}",
        "splits": f"{fold_count} predefined split{'s' * (fold_count > 1)}",
    }[design.kind]
    yield f"We used {scheme}{repeats} (seed {config.seed}), with no patient on both sides of a split."
    shots = _join_words(list(map(str, design.draws)), "or")
    yield f"Each fit was trained on {shots} training patients per class, drawn alike for every method."
    if any(fit.suggested_ids for fits in results.fits.values() for fit in fits.values()):
        yield (
            "With suggested labels, the same total of patients was instead chosen from the training folds by "
            "active learning, in rounds that revealed only the chosen labels, and extended if a class had "
            "not yet been found."
        )
    if config.validation == "all":
        yield "The validation slides of each split served for early stopping."
    elif config.validation:
        yield f"Early stopping used further labeled patients: {config.validation} per class."
    else:
        yield "No validation labels were used."
    planned_count = len(design.list_draws())
    for name, fits in results.fits.items():
        if len(fits) < planned_count:
            yield f"For {name}, {len(fits)} of the {planned_count} planned fits were run."


def _describe_statistics(results: Results, config: DesignConfig) -> Iterator[str]:
    has_focal_fits = any(fit.focal_classes for fits in results.fits.values() for fit in fits.values())
    focal_rule = ", or those of the most positive slide where a fit found focal disease" * has_focal_fits
    yield f"A patient's probabilities were the mean of their slides'{focal_rule}."
    auc = "AUC" if len(results.design.classes) == 2 else "The mean one-vs-rest AUC"
    if results.design.kind == "pairs":
        yield f"{auc} was computed from pairs of predictions of the same fit."
    else:
        yield f"{auc} was computed on each test set and averaged."
    yield (
        f"The 95% intervals combine a Bayesian bootstrap by {config.hold_out or 'patient'} "
        f"({REPLICATE_COUNT} replicates; Rubin, 1981) with the variance between draws, and are Wilson "
        "intervals at the effective sample size (Korn and Graubard, 1998)."
    )
    if len(results.fits) > 1:
        yield (
            f"Differences from {results.reference} are paired by draw, with t intervals and no correction "
            "for multiple comparisons."
        )


def _strip_digest(text: str) -> str:
    return text.rpartition(" ")[0]


def _join_words(words: list[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), words[-1])))
