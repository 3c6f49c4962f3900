"""Few-shot AUC of every method on the TCGA lung and kidney cohorts: `python -m benchmarks.accuracy`.

DYKO_DATA holds `nsclc` and `rcc`, each with `features/` and `labels.csv`. A rerun resumes, or adds methods on
the same draws. The tables show every method in the output directory.
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np

import dyko
from benchmarks.tables import format_markdown
from dyko.cli.options import parse_settings
from dyko.cohort.tables import read_table, write_table
from dyko.methods.registry import list_method_names, resolve_method

COHORTS = ("nsclc", "rcc")
DESIGNS = {"patient": None, "site": "site"}  # the column that is held out
# The slowest methods run one repeat of the four folds, where the others run three.
MAX_DRAWS_BY_METHOD = dict.fromkeys(("transmil", "mico"), 4)
FORWARDED_OPTIONS = ("concepts", "task", "tag", "reference", "jobs", "scheduler", "overwrite")


def write_shuffled_labels(labels, output_path):
    """Write the table `labels` to `output_path`, with the labels permuted among the patients."""
    table = read_table(labels)
    by_patient = table.groupby("case_id")["label"].first()
    permuted = dict(zip(by_patient.index, np.random.default_rng(0).permutation(by_patient), strict=True))
    write_table(output_path, table.assign(label=table["case_id"].map(permuted)))
    return output_path


def run_evaluation(cohort, design, arguments):
    """Evaluate `arguments.methods`, and return the results of every method in the output directory."""
    directory = arguments.output / f"{cohort}-{design}{'-shuffled' * arguments.shuffled}"
    labels = arguments.data / cohort / "labels.csv"
    if arguments.shuffled:
        labels = write_shuffled_labels(labels, directory / "shuffled-labels.csv")
    draws = {name: arguments.draws or MAX_DRAWS_BY_METHOD.get(name) for name in arguments.methods}
    for max_draws in dict.fromkeys(draws.values()):
        evaluation = dyko.evaluate(
            arguments.data / cohort / "features",
            labels,
            directory,
            methods=[name for name in draws if draws[name] == max_draws],
            shots=(4, 8, 16),
            hold_out=DESIGNS[design],
            max_draws=max_draws,
            suggest=arguments.suggest,
            unlabeled=arguments.data / cohort / "features" if arguments.unlabeled else None,
            settings=parse_settings(arguments.set),
            **{name: getattr(arguments, name) for name in FORWARDED_OPTIONS},
        )
    return evaluation.results


def parse_arguments(argv):
    def split_names(text):
        return text.split(",")

    # These features have no text tower.
    supported_methods = [
        name
        for name in list_method_names()
        if resolve_method(name)[0].text_requirement in ("unused", "optional")
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    data_directory = os.environ.get("DYKO_DATA")
    parser.add_argument("--data", type=Path, default=data_directory, required=not data_directory)
    parser.add_argument("-o", "--output", type=Path, default=Path("results/accuracy"))
    parser.add_argument("--methods", type=split_names, default=supported_methods)
    parser.add_argument("--cohorts", nargs="+", choices=COHORTS, default=COHORTS)
    parser.add_argument("--by", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--shuffled", action="store_true", help="shuffle the labels: every AUC should be 0.5")
    parser.add_argument("--suggest", action="store_true", help="add each method on suggested labels")
    parser.add_argument("--unlabeled", action="store_true", help="learn from the training folds; use --tag")
    parser.add_argument("--draws", type=int, help="for each shot count; by default 12, or 4 for the slowest")
    parser.add_argument("--overwrite", action="store_true", help="fit these methods again")
    parser.add_argument("--set", action="append", metavar="NAME=VALUE", help="as in dyko evaluate")
    for name in FORWARDED_OPTIONS[:-1]:
        parser.add_argument(f"--{name}", default="" if name == "tag" else None, help="as in dyko evaluate")
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    for cohort in arguments.cohorts:
        for design in arguments.by:
            results = run_evaluation(cohort, design, arguments)
            print(f"### {cohort.upper()}, by {design}{', labels shuffled' * arguments.shuffled}\n")
            print(
                f"AUC per slide, with its 95% interval:\n\n{format_markdown(results.table(), 'Method')}",
                flush=True,
            )
            if len(results.fits) > 1:
                differences = format_markdown(results.table(paired=True), "Method")
                print(
                    f"Minus `{results.reference}`, on the draws that both ran:\n\n{differences}", flush=True
                )


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dyko").setLevel(logging.INFO)
    try:
        main()
    except dyko.InputError as error:
        raise SystemExit(f"Error: {error}") from error
