import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import dyko
from dyko.cohort.bag import Bag
from dyko.cohort.features import write_bag
from dyko.cohort.metadata import Origin
from dyko.core.errors import InputError
from dyko.encoders.loading import load_text_tower
from dyko.encoders.registry import resolve_encoder
from dyko.knowledge.bank import ConceptBank
from dyko.knowledge.phrases import PROMPT_TEMPLATES, reduce_bank
from tests.knowledge.textures import TEXTURE_NAMES, TILE_PX, draw_textures
from tests.slides import slide_files


def make_region(name, left, right):
    ring = [[left, 0], [right, 0], [right, 1000], [left, 1000]]
    properties = {"classification": {"name": name}} if name else {}
    return {
        "type": "Feature",
        "properties": properties,
        "geometry": {"type": "Polygon", "coordinates": [ring]},
    }


@pytest.fixture
def bank_path(tmp_path):
    return tmp_path / "bank.dyko"


@pytest.fixture
def example_args(tmp_path):
    """Arguments for three slides of six tiles, whose features are (tile index, slide index)."""
    directory = tmp_path / "private-directory"
    for index in range(3):
        coords = np.array([[10 * x, 0] for x in range(6)])
        bag = Bag(
            np.array([[x, index] for x in range(6)]), coords, origin=Origin(encoder="virchow2"), tile_side=10
        )
        write_bag(directory / f"secret-{index}.h5", bag)
    (tmp_path / "names.csv").write_text("slide_id,label\nsecret-0,fat\nsecret-1,fat\nsecret-2,muscle\n")
    return ["--examples", directory, "--labels", tmp_path / "names.csv"]


def test_bank_from_labeled_features_is_reproducible_and_holds_no_ids(run_cli, example_args, bank_path):
    assert run_cli("concepts", *example_args, "-o", bank_path, "--size", 2).exit_code == 0
    bank, content = ConceptBank.load(bank_path), bank_path.read_bytes()
    assert (bank.names, bank.vectors.tolist()) == (("fat", "muscle"), [[2.5, 0.5], [2.5, 2]])
    assert bank.origin.space == "virchow2"
    assert b"secret" not in content
    assert b"private" not in content
    assert run_cli("concepts", *example_args, "-o", bank_path, "--size", 2).exit_code == 0
    assert bank_path.read_bytes() == content


def test_corrupt_example_is_reported_and_skipped(run_cli, example_args, bank_path):
    (example_args[1] / "secret-1.h5").write_bytes(b"truncated")
    result = run_cli("concepts", *example_args, "-o", bank_path, "--size", 2)
    assert (result.exit_code, ConceptBank.load(bank_path).vectors[:, 1].tolist()) == (1, [0, 2])
    assert "Skipped secret-1" in result.stderr


def test_smallest_region_names_a_tile(run_cli, example_args, bank_path):
    directory = example_args[1]
    regions = [
        make_region("Necrosis", 10, 20),
        make_region("Tumor", 0, 50),
        make_region("Ignore*", 40, 50),
        make_region(None, 0, 10),
    ]
    (directory / "secret-0.geojson").write_text(json.dumps(regions))
    (directory / "secret-1.geojson").write_text(
        json.dumps([make_region("tumor ", 50, 60), make_region("Nerve", 1, 2)])
    )
    result = run_cli("concepts", "--examples", directory, "-o", bank_path)
    bank = ConceptBank.load(bank_path)
    assert sorted(zip(bank.names, bank.vectors.tolist(), strict=True)) == [
        ("Necrosis", [1, 0]),
        *(("Tumor", tile) for tile in ([0, 0], [2, 0], [3, 0], [5, 1])),
    ]
    assert "region named Nerve" in result.stderr


def test_slide_regions_become_concepts_of_their_texture(clip_directory, tmp_path, bank_path):
    rng = np.random.default_rng(0)
    rows = [np.hstack(draw_textures(["stripes"] * 4 + ["dots"] * 4, rng).numpy()) for _ in range(4)]
    Image.fromarray(np.vstack(rows)).save(tmp_path / "slide.png")
    regions = [make_region("left", 0, 4 * TILE_PX), make_region("right", 4 * TILE_PX, 8 * TILE_PX)]
    (tmp_path / "slide.geojson").write_text(json.dumps(regions))
    bank = dyko.concepts(
        bank_path, examples=tmp_path / "slide.png", encoder=clip_directory, mpp=1, tile_um=TILE_PX, size=2
    ).bank
    text_embeddings = load_text_tower(resolve_encoder(clip_directory), "cpu").encode_texts(TEXTURE_NAMES)
    assert bank.names == ("left", "right")
    assert [TEXTURE_NAMES[i] for i in (bank.vectors @ text_embeddings.T).argmax(1)] == ["stripes", "dots"]


def test_bank_from_terms_averages_prompt_templates(run_cli, clip_directory, tmp_path, bank_path):
    (tmp_path / "terms.txt").write_text(f"many dots\nstripes {{0}}\nhaze\ndots {'and more ' * 20}\n")
    (tmp_path / "task.toml").write_text('keywords = ["dot"]')
    filter_args = ["--task", tmp_path / "task.toml", "--keyword", "stripe"]
    result = run_cli(
        "concepts",
        "--corpus",
        tmp_path / "terms.txt",
        "--encoder",
        clip_directory,
        "-o",
        bank_path,
        *filter_args,
    )
    bank, spec = ConceptBank.load(bank_path), resolve_encoder(clip_directory)
    assert (bank.kind, bank.names, bank.origin.space) == (
        "text",
        ("many dots", "stripes {0}"),
        spec.text_space,
    )
    embeddings = load_text_tower(spec, "cpu").encode_texts(
        [template.format("many dots") for template in PROMPT_TEMPLATES]
    )
    assert torch.allclose(bank.vectors[0], F.normalize(embeddings.mean(0), dim=0), atol=1e-5)
    assert "Skipped 1 phrases" in result.stderr


def test_reduce_bank_keeps_concept_nearest_each_center():
    angles = torch.tensor([0.0, 0.1, 0.3, 2.0, 2.3, 2.2])
    full_bank = ConceptBank(torch.stack([angles.cos(), angles.sin()], 1), "text", names=tuple("abcdef"))
    reduced = reduce_bank(full_bank, 2)
    assert reduced.names == ("b", "f")
    assert torch.equal(reduced.vectors, full_bank.vectors[[1, 5]])


def test_importing_embeddings_requires_encoder(run_cli, tmp_path, bank_path):
    torch.save(torch.eye(768)[:3], tmp_path / "embeddings.pt")
    command = ["concepts", "--corpus", tmp_path / "embeddings.pt", "-o", bank_path]
    assert "Set --encoder" in run_cli(*command).stderr
    assert "plip produces 512" in run_cli(*command, "--encoder", "plip").stderr
    assert run_cli(*command, "--encoder", "titan").exit_code == 0
    assert (ConceptBank.load(bank_path).origin.space, ConceptBank.load(bank_path).names) == (
        "titan-text",
        None,
    )


def test_invalid_arguments_are_refused_and_write_nothing(run_cli, example_args, bank_path):
    directory, table = example_args[1], example_args[3]
    for args, message in [
        ([], "either --corpus or --examples"),
        (["--examples", directory], "need names"),
        ([*example_args, "--regions", directory], "either --labels or --regions"),
        ([*example_args, "--size", 0], "--size"),
        ([*example_args, "--encoder", "uni"], "made by virchow2"),
        (["--corpus", table, "--labels", table], "apply to --examples"),
        (["--corpus", table, "--encoder", "uni"], "no text tower"),
        ([*example_args, "-o", table], "--overwrite"),
    ]:
        result = run_cli("concepts", "-o", bank_path, *args)
        assert (result.exit_code, message in result.stderr, bank_path.exists()) == (2, True, False), (
            result.stderr
        )


def test_invalid_arguments_are_refused_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; from dyko.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "concepts", "-o", "x"], capture_output=True)
    assert b"either --corpus or --examples" in result.stderr


def test_invalid_regions_file_is_reported(tmp_path, clip_directory):
    slide_files.save_png(tmp_path / "a.png", slide_files.make_tissue(64, 64))
    (tmp_path / "a.geojson").write_text("{")
    with pytest.raises(InputError, match="not valid GeoJSON"):
        dyko.concepts(tmp_path / "bank.dyko", examples=tmp_path, encoder=clip_directory, mpp=2)
