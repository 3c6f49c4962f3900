import shutil
from dataclasses import replace

import pytest
import torch

from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.embedding.provenance import save_encoder_path
from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.knowledge import vocabulary
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.grounding import resolve_knowledge
from dyko.knowledge.tasks import Task
from tests.encoders.tiny import save_clip

UNKNOWN_ORIGIN = Origin()
UNI_ORIGIN = Origin(encoder="uni", space="uni", tile_um=128)


def resolve_with_defaults(origin=UNKNOWN_ORIGIN, feature_dim=32, classes=("LUAD", "LUSC"), **overrides):
    defaults = {
        "encoder": None,
        "task": None,
        "concepts": None,
        "use_text": False,
        "use_bank": True,
        "device": "cpu",
    }
    return resolve_knowledge(classes, origin, feature_dim, **defaults | overrides)


def make_example_bank(origin=UNKNOWN_ORIGIN, feature_dim=32):
    return ConceptBank(torch.ones(2, feature_dim), "examples", origin, ("HNSC", "gland-forming"))


def make_text_bank(encoder, feature_dim):
    return ConceptBank(
        torch.ones(1, feature_dim), "text", Origin(encoder=encoder, space=resolve_encoder(encoder).text_space)
    )


IMPORTED_BANK = ConceptBank(torch.ones(1, 768), "imported")
USER_BANK = ConceptBank.from_vectors(torch.ones(1, 768), ["glands"])


@pytest.mark.parametrize(
    ("origin", "feature_dim", "encoder", "bank", "aligned"),
    [
        (UNKNOWN_ORIGIN, 32, None, make_example_bank(), False),
        (UNI_ORIGIN, 1024, None, make_example_bank(UNI_ORIGIN, 1024), False),
        (UNKNOWN_ORIGIN, 1024, "uni", make_example_bank(UNI_ORIGIN, 1024), False),
        (Origin(encoder="keep", space="keep"), 768, None, make_text_bank("keep", 768), True),
        (UNKNOWN_ORIGIN, 768, "titan", make_text_bank("titan", 768), False),
        (Origin(encoder="conch_v15"), 768, None, IMPORTED_BANK, False),
        (UNKNOWN_ORIGIN, 768, None, USER_BANK, True),
        (UNKNOWN_ORIGIN, 768, "titan", USER_BANK, False),
        (
            UNKNOWN_ORIGIN,
            768,
            "keep",
            ConceptBank.from_vectors(torch.ones(1, 768), ["glands"], encoder="keep"),
            True,
        ),
        (
            UNI_ORIGIN,
            1024,
            None,
            ConceptBank.from_vectors(torch.ones(1, 1024), ["fat"], "examples", encoder="uni"),
            False,
        ),
    ],
)
def test_compatible_bank_is_accepted_without_text_tower(origin, feature_dim, encoder, bank, aligned):
    knowledge = resolve_with_defaults(origin, feature_dim, encoder=encoder, concepts=bank)
    assert (knowledge.bank, knowledge.tower, knowledge.aligned) == (bank, None, aligned)


@pytest.mark.parametrize(
    ("origin", "feature_dim", "encoder", "bank", "message"),
    [
        (UNKNOWN_ORIGIN, 1024, "phikon-v2", make_example_bank(UNI_ORIGIN, 1024), "space uni"),
        (
            UNI_ORIGIN.model_copy(update={"tile_um": 256}),
            1024,
            None,
            make_example_bank(UNI_ORIGIN, 1024),
            "tile scale",
        ),
        (UNKNOWN_ORIGIN, 1024, None, make_example_bank(UNI_ORIGIN, 1024), "declare it with `encoder`"),
        (UNI_ORIGIN, 1024, None, make_example_bank(feature_dim=1024), "build the bank again with `encoder`"),
        (UNKNOWN_ORIGIN, 16, None, make_example_bank(), "width 32"),
        (UNKNOWN_ORIGIN, 768, None, make_text_bank("keep", 768), "declare it with `encoder`"),
        (UNKNOWN_ORIGIN, 512, "plip", make_text_bank("quiltnet", 512), "another space"),
        (UNKNOWN_ORIGIN, 768, "conch-z", make_text_bank("titan", 768), "another space"),
        (UNI_ORIGIN, 1024, None, make_text_bank("keep", 1024), "another space"),
        (UNKNOWN_ORIGIN, 512, "conch", make_text_bank("conch", 512), "projection"),
        (UNKNOWN_ORIGIN, 768, "keep", IMPORTED_BANK, "`encoder` to titan"),
        (UNKNOWN_ORIGIN, 768, None, IMPORTED_BANK, "`encoder` to titan"),
        (UNKNOWN_ORIGIN, 512, None, USER_BANK, "width 768"),
        (UNKNOWN_ORIGIN, 768, "keep", USER_BANK, "build the bank again with `encoder`"),
        (UNKNOWN_ORIGIN, 192, "keep", None, "keep produces 768"),
        (UNI_ORIGIN, 1024, "phikon-v2", None, "uni"),
    ],
)
def test_incompatible_space_or_width_is_refused(origin, feature_dim, encoder, bank, message):
    with pytest.raises(InputError, match=message):
        resolve_with_defaults(origin, feature_dim, encoder=encoder, concepts=bank)


def make_like_task(luad, lusc):
    return Task(classes={"LUSC": {"like": lusc}, "LUAD": {"like": luad}})


def test_like_names_follow_class_order_and_bank_spelling():
    knowledge = resolve_with_defaults(
        task=make_like_task(["Gland forming"], ["hnsc"]), concepts=make_example_bank()
    )
    assert knowledge.like == (("gland-forming",), ("HNSC",))
    assert knowledge.descriptions == ("LUAD", "LUSC")


def test_like_names_must_be_in_bank():
    with pytest.raises(InputError, match=r"like 'glands'.*Choose from: gland-forming, HNSC"):
        resolve_with_defaults(task=make_like_task(["glands"], []), concepts=make_example_bank())
    with pytest.raises(InputError, match="Set `concepts`"):
        resolve_with_defaults(task=make_like_task(["glands"], []))
    assert resolve_with_defaults(task=make_like_task(["glands"], []), use_bank=False).like == ((), ())


def test_unused_descriptions_are_reported(caplog):
    assert resolve_with_defaults(UNI_ORIGIN, 1024, task="nsclc", use_text=True).tower is None
    assert "descriptions are not used: uni has no text tower" in caplog.text


def test_tower_load_error_suggests_disabling_text(tmp_path):
    with pytest.raises(InputError, match=r"text tower of keep cannot be loaded.*`text=False`"):
        resolve_with_defaults(feature_dim=768, encoder=f"keep={tmp_path}", use_text=True)
    assert resolve_with_defaults(feature_dim=768, encoder=f"keep={tmp_path}").bank is None


def test_default_bank_is_vocabulary_filtered_by_task(clip_directory):
    task = Task(keywords=["renal"], classes={"a": {"like": ["pheochromocytoma"]}, "b": {}})
    knowledge = resolve_with_defaults(classes="ab", encoder=clip_directory, task=task, use_text=True)
    names = set(knowledge.bank.names)
    assert knowledge.aligned
    assert {"raisinoid nuclei", "keratin pearls", "pheochromocytoma"} <= names
    assert not {"adrenal medulla", "lepidic adenocarcinoma"} & names


def test_vocabulary_is_cached_per_set_of_weights(clip_directory, monkeypatch):
    monkeypatch.setattr(vocabulary, "read_vocabulary", lambda: dict.fromkeys(["dots", "haze"], "any organ"))
    spec = resolve_encoder(clip_directory)
    tower, calls, build_bank = load_text_tower(spec, "cpu"), [], vocabulary.build_phrase_bank
    monkeypatch.setattr(vocabulary, "build_phrase_bank", lambda *args: calls.append(1) or build_bank(*args))
    first, second = (vocabulary.build_vocabulary_bank(Task(), tower, spec) for _ in range(2))
    assert torch.equal(first.vectors, second.vectors)
    assert len(calls) == 1
    vocabulary.build_vocabulary_bank(Task(), tower, replace(spec, text_space="another"))
    tower.token_embeddings.neg_()
    assert not torch.allclose(vocabulary.build_vocabulary_bank(Task(), tower, spec).vectors, first.vectors)
    assert len(calls) == 3


def test_local_encoder_tower_is_used_regardless_of_directory_name(clip_directory, tmp_path):
    spec = resolve_encoder(str(shutil.copytree(clip_directory, tmp_path / "plip")))
    origin = Origin(encoder=spec.name, revision="first", space=spec.space, repeatable=True)
    assert (
        resolve_with_defaults(origin, use_text=True, use_bank=False).tower is None
    )  # and not that of the hub's plip
    save_encoder_path(spec, "first")
    assert resolve_with_defaults(origin, use_text=True, use_bank=False).tower.embedding_dim == 32
    save_clip(spec.source, seed=1)
    assert resolve_with_defaults(origin, use_text=True, use_bank=False).tower is None
