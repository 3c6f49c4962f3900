import csv
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dyko.cohort.tables import read_table, starts_with_columns, write_table
from dyko.core.errors import InputError
from dyko.knowledge.corpus import read_corpus

IDS = st.sampled_from(["001", "NA", "1e5", "a.b", "José Müller", "1.0", "None"])
CELLS = IDS | st.text("aZ09éüß°µ ,;\"'.", min_size=1, max_size=8).map(str.strip)


@settings(max_examples=200)
@given(
    body=st.lists(st.tuples(IDS, CELLS), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from([[], [["Cohort A"], []], [["Exported, by the lab"], ["Second line", ""]]]),
)
def test_all_dialects_and_encodings_give_one_table(
    tmp_path_factory, body, delimiter, line_ending, encoding, title
):
    text = io.StringIO()
    rows = [*title, ["slide_id", " label"], ["", ""], *body]
    csv.writer(text, delimiter=delimiter, lineterminator=line_ending).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    frame = read_table(path, ["Slide ID"])
    assert list(frame.columns) == ["slide_id", "label"]
    assert list(frame.itertuples(index=False, name=None)) == body
    assert frame.index[0] == len(title) + 3


LATIN = "aZ09éüßÃ°µ±×–€’"


@settings(max_examples=300)
@given(
    st.tuples(
        st.text(LATIN + "≥βж瘤😀", min_size=1, max_size=8), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
    )
    | st.tuples(st.text(LATIN, min_size=1, max_size=8), st.just("cp1252")),
    st.sampled_from([0, 1, 1000]),
)
@example(("µ", "utf-8"), 0)
@example(("±ß°", "cp1252"), 1)
def test_utf8_takes_precedence_and_other_encodings_are_decoded(
    tmp_path_factory, encoded_cell, ascii_row_count
):
    cell, encoding = encoded_cell
    content = ("slide\n" * ascii_row_count + cell).encode(encoding)
    if content.decode(errors="ignore").encode() == content:  # even if it was written as Windows-1252
        cell = content.decode("utf-8-sig").split("\n")[-1]
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_bytes(content)
    assert read_table(path, has_header=False)["1"].tolist() == ["slide"] * ascii_row_count + [cell]


@settings(max_examples=100)
@given(st.lists(st.text("=+-@'1a é,;\"\n", min_size=1, max_size=5).map(str.strip), min_size=1, max_size=4))
def test_formulas_are_escaped_and_round_trip(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_table(path, pd.DataFrame({"slide_id": cells, "=p": -0.5}))
    assert read_table(path).to_dict("list") == {"slide_id": cells, "=p": ["-0.5"] * len(cells)}
    assert starts_with_columns(path, ["slide_id"])
    assert not starts_with_columns(path, ["slide"])
    for row in csv.reader(io.StringIO(path.read_text("utf-8-sig"))):
        assert all(cell[:1] not in tuple("=+-@") or cell[1:].replace(".", "").isdigit() for cell in row)


def test_excel_cells_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    sheet = workbook.create_sheet()
    for row in (["Title"], ["slide_id", "label"], [7, 1.0], [8, "a", "a remark"], ["1e5", 0.5]):
        sheet.append(row)
    sheet["A3"].number_format = "000"
    workbook.save(tmp_path / "t.xlsx")
    frame = read_table(tmp_path / "t.xlsx", ["label"])
    assert frame.to_numpy().tolist() == [["007", "1", ""], ["8", "a", "a remark"], ["1e5", "0.5", ""]]
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="2 sheets"):
        read_table(tmp_path / "t.xlsx", ["label"])


def test_the_worksheet_of_terms_is_selected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this list"])
    sheet = workbook.create_sheet()
    for cell in ("Term", "necrosis"):
        sheet.append([cell])
    workbook.save(tmp_path / "t.xlsx")
    assert read_corpus(tmp_path / "t.xlsx", [])[0] == ["necrosis"]


def test_a_plain_list_keeps_its_commas(tmp_path):
    terms = ["necrosis", "carcinoma, squamous", "keratin", "mucin"]
    (tmp_path / "t.txt").write_text("\n".join(terms))
    assert read_table(tmp_path / "t.txt", has_header=False)["1"].tolist() == terms


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'slide_id,label\na,x\nb,"y\nc,x\n', "row 3: a quote"),
        (b"slide_id,label\na,x\nb,y, rare\nc,x\n", "row 3: more cells"),
        pytest.param(b'slide_id,label\na,"x\n' + b"b,y\n" * 40_000, "row 2: a cell has over", id="long"),
        (b"\n\n", "empty"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\0", "Save it as"),
        ("slide_id,label".encode("utf-16-le"), "Save it as"),
        (b"PK\x03\x04 and no more", "not a valid Excel"),
    ],
)
def test_a_malformed_table_is_rejected(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.csv")


def test_the_real_term_list_matches_pandas(data_directory):
    path = data_directory / "peer-files/tables/umls-terms.csv"
    expected = pd.read_csv(path, dtype=str, keep_default_na=False).map(str.strip)
    assert read_table(path).to_dict("list") == expected.to_dict("list")
