"""The default method on focal tasks, over 24 draws: `python -m benchmarks.lesions [SECTION...]`."""

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.cohorts import compute_mean_metrics, predict_draws
from benchmarks.lesion_tasks import make_decoy_draws, make_needle_draws, mark_one_tile
from benchmarks.tables import run_sections

DEVELOPMENT_PAIRS = [("COADREAD", "THCA"), ("PAAD", "GBMLGG"), ("LUSC", "CCRCC"), ("HNSC", "PRAD")]
HELD_OUT_PAIRS = [("TGCT", "LUAD"), ("THCA", "PRCC"), ("GBMLGG", "BLCA"), ("CCRCC", "LUSC")]
LARGE, SMALL, WHOLE = (0.3, 0.8), (0.05, 0.05), (1, 1)


def compute_auc(draws, method="dyko", **options):
    return compute_mean_metrics(draws, method, **options)["auc"]


def score_decoy_pairs(pairs):
    def score(shots, method="dyko", transform=list, **options):
        row = {
            f"{lesion} in {host}": compute_auc(
                transform(make_decoy_draws(lesion, host, shots, **options)), method
            )
            for lesion, host in pairs
        }
        return row | {"Mean": np.mean(list(row.values()))}

    yield "`probe`, 4 shots", score(4, "probe")
    yield "`dyko-no-dsca`, 4 shots", score(4, "dyko-no-dsca")
    yield "`dyko`, 4 shots", score(4)
    yield "With an example concept", score(4, with_example=True)
    yield "With one marked tile per slide", score(4, transform=mark_one_tile)
    yield "`dyko`, 2 shots", score(2)
    yield "With one marked tile per slide, 2 shots", score(2, transform=mark_one_tile)


def measure_decoys():
    """Mean AUC on lesions among decoys."""
    yield from score_decoy_pairs(DEVELOPMENT_PAIRS)


def measure_held_out():
    """The same on pairs that were not used in development."""
    yield from score_decoy_pairs(HELD_OUT_PAIRS)


def measure_needles():
    """Mean AUC on the needle task, by shots."""
    for organ, tile_count in (("colon", 200), ("colon", 4000), ("lung", 200)):
        for text, shot_counts in ((None, (1, 4)), ("real", (0, 1, 2, 4)), ("shuffled", (4,))):
            row = {
                str(shots): compute_auc(make_needle_draws(shots, organ, tile_count, text))
                for shots in shot_counts
            }
            yield f"{organ}, {tile_count:,} tiles, {text or 'no'} text", dict.fromkeys("0124") | row


def measure_size_shift():
    """Lesions of another size than in training, at 4 shots."""
    for name, fractions in (("large to 5%", (LARGE, SMALL)), ("small to whole slides", (None, WHOLE))):
        tasks = {"Colon tiles": make_needle_draws(4, fractions=fractions)}
        tasks |= {
            " in ".join(pair): make_decoy_draws(*pair, 4, fractions=fractions) for pair in DEVELOPMENT_PAIRS
        }
        for task, draws in tasks.items():
            rows = []
            for targets, probabilities in predict_draws(draws, "dyko"):
                calls, (false_rates, true_rates, _) = (
                    probabilities.argmax(1),
                    roc_curve(targets, probabilities[:, 1]),
                )
                rows.append(
                    [
                        calls[targets == 1].mean(),
                        1 - calls[targets == 0].mean(),
                        true_rates[false_rates <= 0.1].max(),
                    ]
                )
            columns = ("Sensitivity", "Specificity", "Sensitivity at specificity 0.9")
            yield f"{task}, {name}", dict(zip(columns, np.mean(rows, 0), strict=True))


def measure_attention():
    """Mean AUC with which attention and evidence rank the lesion tiles within positive bags, at 4 shots."""
    tasks = {"Needle": make_needle_draws(4)} | {
        " in ".join(pair): make_decoy_draws(*pair, 4) for pair in DEVELOPMENT_PAIRS
    }
    for task, draws in tasks.items():
        aucs = []
        for draw in draws:
            model = draw.fit("dyko")
            for row in draw.test.query("lesion_size > 0").head(10).itertuples():
                explanation = model.explain(row.bag)
                is_lesion = np.arange(len(explanation.evidence)) < row.lesion_size
                rankings = explanation.attention["visual"], explanation.evidence[:, 1]
                aucs.append([roc_auc_score(is_lesion, ranking) for ranking in rankings])
        yield task, dict(zip(("Attention", "Evidence"), np.mean(aucs, 0), strict=True))


def measure_baselines():
    """Mean AUC of gradient-trained methods at 4 shots, over the first 6 draws."""
    tasks = {
        "COADREAD in THCA": make_decoy_draws("COADREAD", "THCA", 4)[:6],
        "Needle, with text": list(make_needle_draws(4, text="real"))[:6],
    }
    for method in ("dyko", "dyko-paper", "abmil"):
        yield f"`{method}`", {task: compute_auc(draws, method) for task, draws in tasks.items()}


if __name__ == "__main__":
    run_sections(
        measure_decoys,
        measure_held_out,
        measure_needles,
        measure_size_shift,
        measure_attention,
        measure_baselines,
    )
