import os
import shutil

import numpy as np
import pytest

from dyko.slides.fingerprint import (
    compute_checksum,
    compute_fingerprint,
    compute_mtime_stamp,
    compute_regions_digest,
)


def test_fingerprint_depends_on_content_and_checksum_on_every_byte(tmp_path):
    content = bytearray(np.random.default_rng(0).bytes(10_000_000))
    (tmp_path / "a.svs").write_bytes(content)
    shutil.copy(tmp_path / "a.svs", tmp_path / "copy.tif")
    assert compute_fingerprint(tmp_path / "a.svs") == compute_fingerprint(tmp_path / "copy.tif")
    for offset, compute_digest in ((100_000, compute_checksum), (-1, compute_fingerprint)):
        content[offset] ^= 1
        (tmp_path / "copy.tif").write_bytes(content)
        assert compute_digest(tmp_path / "a.svs") != compute_digest(tmp_path / "copy.tif")


def test_fingerprint_includes_the_data_files_of_a_slide(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "Data0000.dat").write_text(name)
        (tmp_path / f"{name}.mrxs").write_text("the same thumbnail")
    assert compute_fingerprint(tmp_path / "a.mrxs") != compute_fingerprint(tmp_path / "b.mrxs")


# Users' feature files contain digests that were computed this way. Never update the expected values.
@pytest.mark.parametrize(
    ("compute_digest", "name", "expected"),
    [
        (compute_fingerprint, "a.mrxs", "56db4df724ab8f233a5fa734"),
        (compute_fingerprint, "b.svs", "ba6ccb7e073b7b035dd590ef"),
        (compute_checksum, "a.mrxs", "13fbabae46c10a498535b050"),
        (compute_checksum, "b.svs", "187786e481b5ea366dd21997"),
        (compute_mtime_stamp, "a.mrxs", "cf4746cdaebcfd7a1c11b780"),
        (compute_mtime_stamp, "b.svs", "83e33a66267cde7a2d457254"),
        (compute_regions_digest, "b.geojson", "a622e13829e488422ee72a5f"),
    ],
)
def test_digests_match_format_version_1(tmp_path, compute_digest, name, expected):
    (tmp_path / "a").mkdir()
    sizes = {
        "a.mrxs": 10,
        "a/Data0001.dat": 5_000_003,
        "a/Data0000.dat": 2**22,
        "b.svs": 999,
        "b.geojson": 50,
    }
    for index, (file_name, size) in enumerate(sizes.items()):
        (tmp_path / file_name).write_bytes((bytes(range(251)) * (size // 251 + 1))[:size])
        os.utime(tmp_path / file_name, (1_700_000_000 + index,) * 2)
    assert compute_digest(tmp_path / name) == expected
