import csv

import pytest

from dyko.core.errors import InputError
from dyko.knowledge import corpus
from dyko.knowledge.corpus import read_corpus
from dyko.knowledge.names import normalize_name
from dyko.knowledge.vocabulary import read_vocabulary


def write_quilt_table(path, rows, header=("", "caption", "roi_text", "not_histology")):
    with path.open("w", newline="") as file:
        body = ([index, "a caption,\nof two lines", *row] for index, row in enumerate(rows))
        csv.writer(file).writerows([header, *body])
    return path


def test_quilt_keeps_matching_rows_and_counts_malformed_ones(tmp_path, caplog):
    valid_rows = [
        (["Renal tubules", "foamy  cells"], 0),
        (["adrenal cortex"], 0),
        (["renal tubules", "Bowman's capsule"], 0),
        (["renal lecture slide"], 1),
        ([], 0),
        ("", ""),
    ]
    malformed_rows = [
        ("['renal", 0),
        ("['renal', 3]", 0),
        ("'renal'", 0),
        ("list('ab')", 0),
        ("x" * 200_000, 0),
        (),
    ]
    path = write_quilt_table(tmp_path / "lookup.csv", [*valid_rows, *malformed_rows, (["renal cyst"], 0)])
    phrases = ["Bowman's capsule", "foamy cells", "renal cyst", "Renal tubules"]
    assert read_corpus(path, ["renal"]) == (phrases, "Quilt-1M")
    assert "skipped 6 rows" in caplog.text


def test_quilt_histology_column_is_optional(tmp_path):
    path = write_quilt_table(tmp_path / "lookup.csv", [(["glands"],)], header=("", "caption", "roi_text"))
    assert read_corpus(path, [])[0] == ["glands"]


def test_quilt_keeps_most_frequent_phrases_above_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_PHRASE_COUNT", 2)
    monkeypatch.setattr(corpus, "MAX_COUNTER_SIZE", 10)
    path = write_quilt_table(
        tmp_path / "lookup.csv", [([f"rare {index}", "stroma", "glands"], 0) for index in range(50)]
    )
    assert read_corpus(path, [])[0] == ["glands", "stroma"]


@pytest.mark.parametrize(
    "text",
    [
        "necrosis\nSézary cells, small\nNecrosis\n\nglands\n",
        "Term\r\nnecrosis\r\nSézary cells, small\r\nglands\r\n",
        "My terms\n\nid;entity_name;kind\n1;necrosis;a\n2;Sézary cells, small;b\n3;glands;c\n4;;d\n",
    ],
)
def test_term_list_formats(tmp_path, text):
    (path := tmp_path / "terms.txt").write_bytes(text.encode("cp1252"))
    assert read_corpus(path, []) == (["glands", "necrosis", "Sézary cells, small"], "term list")


def test_ambiguous_column_requires_column_argument(tmp_path):
    (path := tmp_path / "terms.csv").write_text("code,Befund\n1,Nekrose\n2,Drüsen\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"`column`\. It has code, Befund"):
        read_corpus(path, [])
    assert read_corpus(path, [], "befund")[0] == ["Drüsen", "Nekrose"]
    with pytest.raises(InputError, match="no phrase with any of the keywords lung"):
        read_corpus(path, ["lung"], "befund")


def test_real_umls_terms(data_directory):
    phrases, _ = read_corpus(data_directory / "peer-files/tables/umls-terms.csv", [])
    assert len(phrases) > 27_000
    assert "eicosapentaenoic acid" in phrases
    assert not {"entity_name", "C0000545"} & set(phrases)


def test_vocabulary_is_large_and_has_no_duplicates():
    terms = read_vocabulary()
    assert len({frozenset(normalize_name(term).split()) for term in terms}) == len(terms) >= 1500
    assert len(set(terms.values())) >= 20
