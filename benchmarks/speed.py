"""Training and prediction against the dense form: `python -m benchmarks.speed [SECTION...]`."""

import zlib
from functools import cache

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

import dyko
from benchmarks.dense import DenseDyKo
from benchmarks.measurement import make_random_bag, measure_median_seconds, time_call
from benchmarks.tables import run_sections
from dyko.core.kmeans import fit_kmeans
from dyko.encoders.bert_tower import BertTower
from dyko.encoders.causal_tower import CausalTower, TextPooling
from dyko.encoders.families import conch, keep
from dyko.encoders.image import select_inference_dtype
from dyko.encoders.text import TextTokenizer
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import Knowledge
from dyko.knowledge.phrases import reduce_bank
from dyko.knowledge.tasks import load_task
from dyko.methods.tile_features import TileFeatures

TILE_COUNT, FEATURE_DIM, CONCEPT_COUNT, VOCABULARY_SIZE = 10_000, 768, 1000, 30_000
LABELS = [0, 1] * 4
CPU = torch.device("cpu")


@cache
def make_bags():
    return [make_random_bag(TILE_COUNT, seed=seed) for seed in range(len(LABELS))]


@cache
def make_concept_vectors():
    return F.normalize(torch.from_numpy(make_random_bag(CONCEPT_COUNT, seed=100)))


def fit_model(method="dyko", knowledge=None, **settings):
    return dyko.Classifier(method, device="cpu", **settings).fit(make_bags(), LABELS, knowledge=knowledge)


@cache
def time_dense_step():
    model, features = DenseDyKo(make_concept_vectors(), 2), torch.from_numpy(make_bags()[0])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_step():
        optimizer.zero_grad()
        model.compute_loss(features, torch.tensor(0)).backward()
        optimizer.step()

    return measure_median_seconds(run_step)


def format_comparison(seconds, baseline_seconds):
    return {
        "Seconds": f"{seconds:.3g}",
        "Baseline": f"{baseline_seconds:.3g}",
        "Times as fast": f"{baseline_seconds / seconds:.3g}",
    }


def measure_step():
    """One update of `dyko-paper` on one slide of 10,000 tiles, against the dense form's."""
    method = fit_model("dyko-paper", updates=1).state_.method.train()
    batch = [(TileFeatures(torch.from_numpy(make_bags()[0])), torch.tensor(0))]
    seconds = measure_median_seconds(method.run_update, method.create_optimizer(), batch, repeat_count=21)
    yield "`dyko-paper`", format_comparison(seconds, time_dense_step())


@torch.no_grad()
def measure_prediction():
    """An unseen bag, including its k-means and the validation of its values, against the dense form."""
    dense = DenseDyKo(make_concept_vectors(), 2).eval()
    bank = ConceptBank.from_vectors(make_concept_vectors(), ["tissue"] * CONCEPT_COUNT)
    models = {
        "`dyko`, diffuse": fit_model(concepts=bank, gate_bias=-99),
        "`dyko`, focal": fit_model(concepts=bank, gate_bias=99),
        "`dyko-paper`": fit_model("dyko-paper", concepts=bank, updates=1),
    }
    for tile_count in (TILE_COUNT, 10 * TILE_COUNT):
        bag = make_random_bag(tile_count, seed=50)
        baseline_seconds = measure_median_seconds(dense, torch.from_numpy(bag), repeat_count=3)
        for name, model in models.items():
            seconds = measure_median_seconds(model.predict_proba, [bag], repeat_count=11)
            yield f"{name}, {tile_count:,} tiles", format_comparison(seconds, baseline_seconds)


def measure_small_bags():
    """`predict_proba` on 1,000 bags, against `abmil`."""
    for name, tile_counts in (
        ("40 tiles", [40] * 1000),
        ("10 to 200 tiles", [10 + index % 191 for index in range(1000)]),
    ):
        bags = [make_random_bag(count, seed=seed) for seed, count in enumerate(tile_counts)]
        models = (dyko.Classifier(method, device="cpu").fit(bags[:8], LABELS) for method in ("dyko", "abmil"))
        yield (
            name,
            format_comparison(
                *(measure_median_seconds(model.predict_proba, bags, repeat_count=3) for model in models)
            ),
        )


def measure_devices():
    """Seconds of `dyko` on each device, from arrays in the host's memory."""
    small_bags = [make_random_bag(40, seed=seed) for seed in range(1000)]
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        model = dyko.Classifier(device=device)
        row = {
            "Fit, 8 × 10,000 tiles": measure_median_seconds(model.fit, make_bags(), LABELS, repeat_count=3),
            "Predict 10,000 tiles": measure_median_seconds(
                model.predict_proba, make_bags()[:1], repeat_count=11
            ),
            "Predict 1,000 × 40 tiles": measure_median_seconds(
                model.predict_proba, small_bags, repeat_count=3
            ),
        }
        yield device, {name: f"{seconds:.3g}" for name, seconds in row.items()}


def make_random_tower(name):
    """Return a text tower with the dimensions of encoder `name`, and 1.5 tokens per word."""

    def tokenize(texts):
        return [
            [
                zlib.crc32(text[index:].encode()) % VOCABULARY_SIZE
                for index in range(3 * len(text.split()) // 2)
            ]
            for text in texts
        ]

    tokenizer = TextTokenizer(tokenize, [1], [2], VOCABULARY_SIZE)
    if name == "KEEP":
        return BertTower(BertModel(BertConfig()), tokenizer, keep.CONTEXT_LENGTH).freeze(CPU)
    return CausalTower(
        conch.TEXT_CONFIG,
        tokenizer,
        TextPooling.CLASS_TOKEN,
        vocabulary_size=VOCABULARY_SIZE,
        context_length=128,
        embedding_dim=FEATURE_DIM,
    ).freeze(CPU)


def measure_fitting():
    """A whole fit on 8 bags of 10,000 tiles, against 2 dense training steps."""
    baseline_seconds = 2 * time_dense_step()
    yield "No text", format_comparison(measure_median_seconds(fit_model, repeat_count=3), baseline_seconds)
    descriptions = tuple(entry.description for entry in load_task("nsclc").classes.values())
    bank = ConceptBank(make_concept_vectors(), "text")
    for name, is_aligned in (("TITAN", False), ("KEEP", True)):
        knowledge = Knowledge(descriptions, ((), ()), bank, make_random_tower(name), is_aligned)
        seconds = measure_median_seconds(fit_model, "dyko", knowledge, repeat_count=3)
        yield f"A frozen tower of {name}'s size", format_comparison(seconds, baseline_seconds)


def measure_phrases():
    """1,000 concepts from 100,000 embedded phrases, against Faiss's k-means."""
    import faiss  # its OpenMP runtime is loaded for this section only

    generator = torch.Generator().manual_seed(0)
    topics = torch.randn(3000, FEATURE_DIM, generator=generator) + torch.from_numpy(make_random_bag(3000))
    topic_indices = (3000 * torch.rand(100_000, generator=generator) ** 2).long()
    noise = torch.randn(len(topic_indices), FEATURE_DIM, generator=generator)
    vectors = F.normalize(topics[topic_indices] + noise)
    faiss_kmeans = faiss.Kmeans(FEATURE_DIM, CONCEPT_COUNT, niter=20)
    _, baseline_seconds = time_call(faiss_kmeans.train, vectors.numpy())
    _, seconds = time_call(reduce_bank, ConceptBank(vectors, "text"), CONCEPT_COUNT)
    centers, assignments = fit_kmeans(vectors, CONCEPT_COUNT)
    inertia = float((vectors - centers[assignments]).square().sum())
    inertia_ratio = inertia / faiss_kmeans.assign(vectors.numpy())[0].sum()
    yield f"With {inertia_ratio:.3f} times its inertia", format_comparison(seconds, baseline_seconds)


def measure_machine():
    """The machine's memory bandwidth and peak matrix multiplication rate."""
    large, square = torch.rand(100_000, FEATURE_DIM), torch.rand(2048, 2048)
    yield "Reading memory", {"Rate": f"{large.nbytes / measure_median_seconds(large.sum) / 1e9:.1f} GB/s"}
    for dtype in dict.fromkeys((torch.float32, select_inference_dtype(CPU))):
        seconds = measure_median_seconds(torch.mm, square.to(dtype), square.to(dtype), repeat_count=21)
        yield f"Products in {dtype}", {"Rate": f"{2 * 2048**3 / seconds / 1e9:.0f} GFLOP/s"}


if __name__ == "__main__":
    run_sections(
        measure_step,
        measure_prediction,
        measure_small_bags,
        measure_devices,
        measure_fitting,
        measure_phrases,
        measure_machine,
    )
