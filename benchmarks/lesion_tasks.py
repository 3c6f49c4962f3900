"""Tasks in which a few tiles determine the label. Their features are real, and their bags are composed.

A positive bag's first `lesion_size` rows are its lesion.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import dyko
from benchmarks.cohorts import (
    CPU,
    DRAW_COUNT,
    BenchmarkDraw,
    find_feature_files,
    get_data_directory,
    load_cohort,
)
from dyko.classifier.inputs import CachedBag
from dyko.knowledge.examples import bank_from_examples
from dyko.knowledge.tasks import Task

CLASSES = ("normal", "tumor")
DECOY_SIZE, MIN_HOST_ROWS, EXAMPLE_SLIDE_COUNT = 3, 30, 8
SOURCE_COHORTS = {"LUAD": "nsclc", "LUSC": "nsclc", "CCRCC": "rcc", "PRCC": "rcc"}


def build_table(bags, lesion_sizes):
    labels = [CLASSES[size > 0] for size in lesion_sizes]
    columns = {"bag": [CachedBag(bag, CPU) for bag in bags], "label": labels, "lesion_size": lesion_sizes}
    return pd.DataFrame(columns).assign(patient=range(len(bags)))


@cache
def load_slides(cancer_type, min_row_count):
    """Return the features of one slide per patient of `cancer_type`."""
    name = SOURCE_COHORTS.get(cancer_type, "other-organs")
    _, table = load_cohort(name, (cancer_type,))
    features = table.index.to_series().map(
        lambda slide_id: dyko.read_bag(find_feature_files(name)[slide_id]).features
    )
    table = table[features.map(len) >= min_row_count].drop_duplicates("patient")
    return features[table.index].tolist()


def compose_decoy_bags(hosts, lesions, bag_count, rng, lesion_fraction=None):
    """Give each host rows of another host as decoys, and every other one rows of a slide in `lesions`."""
    bags, sizes = [], []
    for index in range(bag_count):
        bag = rng.permutation(hosts[index % len(hosts)])
        bag[-DECOY_SIZE:] = rng.permutation(hosts[(index + rng.integers(1, len(hosts))) % len(hosts)])[
            :DECOY_SIZE
        ]
        size = (
            index
            % 2
            * (DECOY_SIZE if lesion_fraction is None else round(len(bag) * rng.uniform(*lesion_fraction)))
        )
        bag[:size] = np.resize(rng.permutation(lesions[rng.integers(len(lesions))]), (size, bag.shape[1]))
        bags.append(bag)
        sizes.append(size)
    return build_table(bags, sizes)


@cache
def make_decoy_draws(lesion_type, host_type, shots, with_example=False, fractions=(None, None)):
    """Return draws whose training bags, test bags and example concept share no patient."""
    rng, draws = np.random.default_rng(0), []
    for _ in range(DRAW_COUNT):
        hosts, lesions = (
            [slides[index] for index in rng.permutation(len(slides))]
            for slides in (load_slides(host_type, MIN_HOST_ROWS), load_slides(lesion_type, DECOY_SIZE))
        )
        examples, lesions, split = (
            lesions[:EXAMPLE_SLIDE_COUNT],
            lesions[EXAMPLE_SLIDE_COUNT:],
            len(hosts) // 3,
        )
        train = compose_decoy_bags(hosts[:split], lesions[:16], 2 * shots, rng, fractions[0])
        test = compose_decoy_bags(hosts[split:], lesions[16:], 40, rng, fractions[1])
        options = {}
        if with_example:
            bank = bank_from_examples(["lesion"] * len(examples), examples, size=16)
            options = {"concepts": bank, "task": Task(classes={"normal": {}, "tumor": {"like": ("lesion",)}})}
        draws.append(BenchmarkDraw(train, test, options))
    return draws


def mark_one_tile(draws):
    """Return `draws` with one lesion tile marked in each positive training bag."""
    return [
        replace(
            draw,
            fit_options={
                "annotations": [{"tumor": [0]} if size else None for size in draw.train["lesion_size"]]
            },
        )
        for draw in draws
    ]


def load_tiles(name):
    """Return the normal and the tumor tiles in the file `name`."""
    tiles, labels = (
        np.load(get_data_directory() / f"{name}.npy"),
        pd.read_csv(get_data_directory() / f"{name}.csv")["label"],
    )
    is_normal = labels.isin(["benign", "normal"]).to_numpy()
    return tiles[is_normal], tiles[~is_normal]


def compose_needle_bags(normal, tumor, bag_count, tile_count, rng, lesion_fraction=None):
    """Return bags of `normal` tiles, which repeat if there are too few. Every other bag has `tumor` tiles."""
    bags, sizes = [], []
    for index in range(bag_count):
        size = (
            rng.integers(1, 4)
            if lesion_fraction is None
            else round(tile_count * rng.uniform(*lesion_fraction))
        )
        size = index % 2 * int(size)
        background = rng.choice(normal, tile_count - size, replace=tile_count > len(normal))
        bags.append(np.concatenate([rng.choice(tumor, size, replace=False), background]))
        sizes.append(size)
    return build_table(bags, sizes)


@cache
def make_needle_test(organ, tile_count, lesion_fraction):
    """Return the training tiles and the test bags. Lung tiles come in one file, which is split in half."""
    if organ == "colon":
        train, test = load_tiles("colon-tiles/valid"), load_tiles("colon-tiles/test")
    else:
        train, test = ([tiles[half::2] for tiles in load_tiles("lung-tiles/valid")] for half in range(2))
    return train, compose_needle_bags(*test, 100, tile_count, np.random.default_rng(0), lesion_fraction)


def make_needle_draws(shots, organ="colon", tile_count=200, text=None, fractions=(None, None)):
    """Yield needle draws. `text` is None, "real", or "shuffled" to permute the text vectors' groups."""
    tiles, test = make_needle_test(organ, tile_count, fractions[1])
    rng, shuffling = np.random.default_rng(1), np.random.default_rng(2)
    vectors = np.load(get_data_directory() / "text-vectors/quiltnet.npy")
    groups = pd.read_csv(get_data_directory() / "text-vectors/prompts.csv")["group"].tolist()
    for _ in range(DRAW_COUNT if shots else 1):
        options = {}
        if text:
            names = shuffling.permutation(groups).tolist() if text == "shuffled" else groups
            task = Task(classes={"normal": {"like": ("normal",)}, "tumor": {"like": ("carcinoma",)}})
            options = {"concepts": dyko.ConceptBank.from_vectors(vectors, names), "task": task}
        yield BenchmarkDraw(
            compose_needle_bags(*tiles, 2 * shots, tile_count, rng, fractions[0]), test, options
        )
