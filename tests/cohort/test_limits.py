"""Each test runs in a subprocess, under real memory and file size limits."""

import re
import subprocess
import sys
import zipfile
from operator import methodcaller

import h5py
import numpy as np
import openpyxl
import pytest
import torch

from dyko.cohort.bag import Bag
from dyko.cohort.features import read_bag, write_bag
from tests.cohort.files import make_coords, make_features, save_stamp, save_trident

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import re, resource, sys
from dyko.cohort.features import as_bag, read_bag, write_bag
from dyko.core.errors import InputError
def read_memory_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run_python(code, *arguments):
    process = subprocess.run(
        [sys.executable, "-c", PRELUDE + code, *arguments], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.splitlines()


def rewrite_zip(source, target, name, transform):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.namelist():
            new.writestr(member, transform(old.read(member)) if member.endswith(name) else old.read(member))


class GigabytePickle:
    def __reduce__(self):
        return bytearray, (2**30,)


def test_oversized_declarations_are_rejected_before_allocation(tmp_path):
    directory, shape = tmp_path / "declared", (1_000_000, 1000)
    directory.mkdir()
    for name, options in {"plain": {}, "compressed": {"compression": "gzip"}}.items():
        with h5py.File(directory / f"{name}.h5", "w") as file:
            file.create_dataset("features", shape, "f4", **options)
    with h5py.File(directory / "coords.h5", "w") as file:
        file["features"] = make_features()
        file.create_dataset("coords", (10**9, 2), "i8")
    with (directory / "header.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    torch.save(torch.zeros(1).expand(shape), directory / "view.pt")
    rewrite_zip(directory / "view.pt", directory / "compressed.pt", "data/0", lambda _: bytes(2**24))
    torch.save(GigabytePickle(), directory / "bytes.pt")
    torch.save(GigabytePickle(), directory / "legacy-bytes.pt", _use_new_zipfile_serialization=False)
    (directory / "rows.csv").write_text("a\n" * 2_000_001)
    with (directory / "bytes.csv").open("wb") as file:
        file.truncate(2**30)
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "a"
    workbook.save(tmp_path / "a.xlsx")
    for name, cells in {
        "compressed": b"<row>" + b"<c/>" * 2**22 + b"</row>",
        "wide": b"".join(b'<row><c r="XFD%d"><v>1</v></c></row>' % row for row in range(2, 5000)),
        "long": b'<row r="999999999"><c><v>1</v></c></row>',
    }.items():
        rewrite_zip(
            tmp_path / "a.xlsx",
            directory / f"{name}.xlsx",
            "sheet1.xml",
            methodcaller("replace", b"</sheetData>", cells + b"</sheetData>"),
        )
    code = """
import openpyxl, torch
from dyko.cohort.tables import read_table
resource.setrlimit(resource.RLIMIT_AS, (read_memory_bytes("VmSize") + 2**29, -1))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try: (read_table if path.endswith(("xlsx", "csv")) else read_bag)(path)
    except InputError as error: print(error)
"""
    lines = run_python(code, *directory.iterdir())
    assert len(lines) == 13
    assert [
        line for line in lines if not re.search(" declares |The limits are|plain array|legacy format", line)
    ] == []


@pytest.mark.parametrize("name", ["trident.h5", "stamp.h5", "double.npy"])
def test_reading_has_low_memory_overhead_and_imports_no_torch(tmp_path, name):
    features, path = np.tile(make_features(300, 512), (100, 1)), tmp_path / name
    save = {"trident.h5": save_trident, "stamp.h5": save_stamp, "double.npy": np.save}[name]
    save(path, features.astype(float) if name == "double.npy" else features)
    code = """
before = read_memory_bytes("VmRSS")
bag = read_bag(sys.argv[1])
bag.fingerprints
print((read_memory_bytes("VmHWM") - before) / bag.features.nbytes, "torch" in sys.modules, sep="\\n")
"""
    peak, imported_torch = run_python(code, path)
    assert 1 <= float(peak) < 1.4
    assert imported_torch == "False"


def test_a_full_disk_leaves_the_earlier_file(tmp_path):
    write_bag(tmp_path / "s.h5", Bag(make_features()))
    code = """
bag = as_bag([[1.0] * 1000] * 100)
for max_file_bytes in (0, 1000, 3000, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, -1))
    try: write_bag(sys.argv[1], bag)
    except OSError as error: print(error.strerror)
"""
    assert run_python(code, tmp_path / "s.h5") == ["File too large"] * 4
    assert [file.name for file in tmp_path.iterdir()] == ["s.h5"]
    assert np.array_equal(read_bag(tmp_path / "s.h5").features, make_features())


def test_a_write_that_fails_at_any_offset_raises_oserror(tmp_path):
    bag = Bag(make_features(300), make_coords(300))
    write_bag(tmp_path / "s.h5", bag)
    content = (tmp_path / "s.h5").read_bytes()
    limits = [*range(0, len(content), 251), len(content) - 1]
    code = """
bag = read_bag(sys.argv[1])
for max_file_bytes in sys.argv[2:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(max_file_bytes), -1))
    try: write_bag(sys.argv[1], bag)
    except OSError as error: print(error.strerror)
"""
    assert run_python(code, tmp_path / "s.h5", *map(str, limits)) == ["File too large"] * len(limits)
    assert (tmp_path / "s.h5").read_bytes() == content
