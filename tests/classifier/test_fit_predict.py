from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import dyko
from dyko.cohort.metadata import Origin
from dyko.methods.registry import list_method_names
from tests.bags import make_planted_bags

DYKO_VARIANTS = [{"method": "dyko"}, {"method": "dyko-paper", "updates": 25}]
TEST_BAGS, TEST_LABELS = make_planted_bags(class_count=3, seed=1)


def fit_model(**options):
    return dyko.Classifier(**options).fit(*make_planted_bags(class_count=3))


@pytest.fixture(scope="module", params=DYKO_VARIANTS, ids=lambda options: options["method"])
def options(request):
    return request.param


@pytest.fixture(scope="module")
def model(options):
    return fit_model(**options)


@pytest.mark.parametrize("method", [name for name in list_method_names() if name.startswith("dyko")])
def test_every_variant_learns_a_planted_signal(method):
    model = fit_model(method=method, **({"updates": 100} if method == "dyko-paper" else {}))
    assert np.mean(model.predict(TEST_BAGS) == TEST_LABELS) > 0.9


def test_one_seed_gives_one_result_and_does_not_change_the_global_generator(model, options):
    torch.manual_seed(5)
    rng_state = torch.get_rng_state()
    assert np.array_equal(fit_model(**options).predict_proba(TEST_BAGS), model.predict_proba(TEST_BAGS))
    assert torch.equal(torch.get_rng_state(), rng_state)
    first, second = (
        fit_model(**options | {"updates": 8}, seed=seed).predict_proba(TEST_BAGS) for seed in (0, 1)
    )
    assert not np.allclose(first, second)


@pytest.mark.parametrize(
    "setting",
    [
        {"consistency": 0},
        {"prototypes": 3},
        {"retrieved": 2},
        {"temperature": 1},
        {"heads": 2},
        {"bank_size": 8},
    ],
)
def test_each_setting_changes_the_classifier(options, setting):
    # The default method's gradient updates and its knowledge stream are inactive without these.
    bank = dyko.ConceptBank.from_vectors(TEST_BAGS[4], ["tissue"] * len(TEST_BAGS[4]), kind="examples")
    options = {"updates": 8, "concepts": bank, "learning_rate": 0.02} | options
    ratio = fit_model(**options, **setting).predict_proba(TEST_BAGS) / fit_model(**options).predict_proba(
        TEST_BAGS
    )
    assert np.abs(np.log(ratio)).max() > 1e-4


@pytest.mark.parametrize("tile_count", [1, 7, 60, 4000])
def test_the_order_of_a_bags_rows_does_not_matter(model, tile_count):
    bags, _ = make_planted_bags(class_count=3, shots=1, tile_count=tile_count, seed=2)
    shuffled = [np.random.default_rng(0).permutation(bag) for bag in bags]
    assert np.abs(model.predict_proba(shuffled) - model.predict_proba(bags)).max() < 1e-4


def test_the_default_does_not_depend_on_the_feature_scale():
    bags, labels = make_planted_bags(class_count=3)
    expected = fit_model().predict_proba(TEST_BAGS)
    for scale in (1e-3, 1e3):
        model = dyko.Classifier().fit([scale * bag for bag in bags], labels)
        assert np.abs(model.predict_proba([scale * bag for bag in TEST_BAGS]) - expected).mean() < 0.02


@pytest.mark.parametrize(("shots", "tile_count"), [(1, 1), (1, 30), (4, 1), (3, 2)])
def test_the_smallest_cohorts_train(options, shots, tile_count):
    bags, labels = make_planted_bags(shots=shots, tile_count=tile_count)
    model = dyko.Classifier(**options | {"updates": 60}).fit(bags, labels)
    assert model.predict(bags).tolist() == labels


def test_constant_bags_give_uniform_probabilities():
    bags = [np.full((5, 16), 3)] * 4
    np.testing.assert_allclose(dyko.Classifier().fit(bags, "aabb").predict_proba(bags), 0.5, atol=0.01)


def test_bags_and_labels_are_accepted_in_all_common_types(tmp_path):
    bags, labels = make_planted_bags()
    np.save(tmp_path / "a.npy", bags[0])
    torch.save(torch.tensor(bags[1]), tmp_path / "b.pt")
    mixed = [tmp_path / "a.npy", str(tmp_path / "b.pt"), torch.tensor(bags[2]), dyko.Bag(bags[3]), *bags[4:]]
    expected = dyko.Classifier().fit(bags, labels).predict_proba(bags)
    for converted_labels in (np.array(labels), torch.tensor(labels), pd.Series(labels, dtype=float)):
        model = dyko.Classifier().fit(iter(mixed), converted_labels)
        assert model.classes_.tolist() == [0, 1]
        np.testing.assert_allclose(model.predict_proba(np.stack(bags)), expected)


def test_bags_beyond_the_memory_budget_are_read_again_with_the_same_result(tmp_path, monkeypatch):
    bags, labels = make_planted_bags()
    files = [tmp_path / f"{index}.npy" for index in range(len(bags))]
    for file, bag in zip(files, bags, strict=True):
        np.save(file, bag)
    expected = dyko.Classifier().fit(files, labels).predict_proba(files)
    monkeypatch.setattr("dyko.classifier.inputs.MAX_RESIDENT_BYTES", 0)
    assert np.array_equal(dyko.Classifier().fit(files, labels).predict_proba(files), expected)


def test_validation_bags_count_as_seen_in_training():
    validation_bags, validation_labels = make_planted_bags(seed=3)
    model = dyko.Classifier("dyko-paper", updates=5)
    model.fit(*make_planted_bags(), validation=(validation_bags, validation_labels))
    assert all(model.assess(bag).seen for bag in validation_bags)


@pytest.mark.parametrize("patients", [None, "aabcdeefghii"])
def test_the_order_of_the_bags_does_not_change_the_model_file(options, patients, tmp_path):
    bags, labels = make_planted_bags(class_count=3)
    for name, step in (("forward", 1), ("reversed", -1)):
        validation = TEST_BAGS[::step], TEST_LABELS[::step]
        model = dyko.Classifier(**options)
        model.fit(bags[::step], labels[::step], patients=patients and patients[::step], validation=validation)
        model.save(tmp_path / name)
    assert (tmp_path / "forward").read_bytes() == (tmp_path / "reversed").read_bytes()


def test_concurrent_fits_equal_a_serial_fit(model, options):
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(fit_model, **options) for _ in range(3)]
        torch.rand(1000)
    for future in futures:
        assert np.array_equal(future.result().predict_proba(TEST_BAGS), model.predict_proba(TEST_BAGS))


def test_a_slide_of_other_tissue_is_unfamiliar_and_a_training_slide_is_seen():
    bags, labels = make_planted_bags(shots=8)
    model = dyko.Classifier().fit(bags, labels)
    predictions = [model.assess(bag) for bag in make_planted_bags(shots=20, seed=1)[0]]
    assert np.mean([prediction.unfamiliar for prediction in predictions]) <= 0.15
    assert not any(prediction.seen for prediction in predictions)
    assert model.assess(bags[0][:, ::-1]).unfamiliar
    assert model.assess(bags[0][::-1]).seen


BAGS, LABELS = make_planted_bags(shots=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dyko.Classifier("dyco").fit(BAGS, LABELS), "Choose from: dyko"),
        (lambda: dyko.Classifier(m=3), "no setting 'm'"),
        (lambda: dyko.Classifier(temperature=0).fit(BAGS, LABELS), "temperature"),
        (lambda: dyko.Classifier(seed=None).fit(BAGS, LABELS), "seed"),
        (lambda: dyko.Classifier().fit(BAGS, dict(zip("wxyz", LABELS, strict=True))), "as a list"),
        (lambda: dyko.Classifier(learning_rate=1e30, updates=8).fit(BAGS, LABELS), "diverged"),
        (lambda: dyko.Classifier(device="tpu").fit(BAGS, LABELS), "not available"),
        (lambda: dyko.Classifier().predict(BAGS), "not been fitted"),
        (lambda: dyko.Classifier().fit([], []), "no labeled slide"),
        (lambda: dyko.Classifier().fit(BAGS, "aaaa"), "two classes"),
        (lambda: dyko.Classifier().fit(BAGS, "ab"), "2 values for 4 bags"),
        (lambda: dyko.Classifier().fit(BAGS, ["a", "b", None, "a"]), "not None"),
        (lambda: dyko.Classifier().fit(BAGS, ["a", "b", 1, 2]), "mixes strings and integers"),
        (lambda: dyko.Classifier().fit(BAGS, LABELS).predict(BAGS[0]), "list of bags"),
        (lambda: dyko.Classifier("dyko-paper", heads=5).fit(BAGS, LABELS), "a divisor of 16"),
        (lambda: dyko.Classifier().fit(BAGS, LABELS, validation=(BAGS, [0, 1, 2, 2])), "label 2"),
        (lambda: dyko.Classifier("top").fit(BAGS, LABELS), "needs a text tower"),
    ],
)
def test_invalid_arguments_raise_a_specific_error(call, message):
    with pytest.raises(dyko.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (dyko.Bag(BAGS[0], origin=Origin(encoder="theirs", tile_um=128)), "theirs"),
        (dyko.Bag(BAGS[0], origin=Origin(encoder="ours", tile_um=256)), "256 µm"),
        (dyko.Bag(BAGS[0][:, :8]), "feature dimension 8"),
    ],
)
def test_features_of_another_origin_are_refused(other, message):
    bags = [dyko.Bag(bag, origin=Origin(encoder="ours", tile_um=128)) for bag in BAGS]
    with pytest.raises(dyko.InputError, match=message):
        dyko.Classifier().fit(bags, LABELS).predict([other])
    with pytest.raises(dyko.InputError, match=message):
        dyko.Classifier().fit([*bags[:3], other], LABELS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_predicts_as_the_cpu_does(options, tmp_path):
    model = fit_model(**options, device="cuda")
    model.save(tmp_path / "model.dyko")
    cpu_model = dyko.load(tmp_path / "model.dyko", device="cpu")
    np.testing.assert_allclose(model.predict_proba(TEST_BAGS), cpu_model.predict_proba(TEST_BAGS), atol=1e-3)
