import pytest

from dyko.cohort.tables import read_table
from dyko.core.errors import InputError
from dyko.knowledge.tasks import PRESET_PATHS, load_task


def get_descriptions(task, labels):
    return [entry.description for entry in load_task(task).resolve_labels(labels, task)]


@pytest.mark.parametrize(
    ("preset", "labels", "words"),
    [
        ("nsclc", ["LUSC", "luad"], ["squamous", "adenocarcinoma"]),
        ("NSCLC", ["TCGA-LUAD", "Lung_Squamous_Cell_Carcinoma"], ["adenocarcinoma", "squamous"]),
        ("rcc", ["KICH", "KIRC", "KIRP"], ["Chromophobe", "Clear cell", "Papillary"]),
        ("rcc", ["chRCC", "ccRCC"], ["Chromophobe", "Clear cell"]),
        ("camelyon16", ["tumor_tissue", "normal_tissue"], ["Metastatic", "free of tumor"]),
        ("ubc-ocean", ["LGSC", "High grade serous"], ["Low-grade", "High-grade"]),
    ],
)
def test_presets_match_labels_by_name(preset, labels, words):
    assert all(word in text for word, text in zip(words, get_descriptions(preset, labels), strict=True))


@pytest.mark.parametrize(
    ("preset", "table", "column"),
    [
        ("nsclc", "nsclc/labels.csv", "label"),
        ("rcc", "rcc/labels.csv", "label"),
        ("rcc", "peer-files/tables/tcga-kidney.csv", "oncotree_code"),
        ("ubc-ocean", "peer-files/tables/ubc-ocean.csv", "label"),
        ("camelyon16", "peer-files/tables/camelyon16-reference.csv", "2"),
    ],
)
def test_presets_match_labels_of_real_cohorts(data_directory, preset, table, column):
    labels = sorted(set(read_table(data_directory / table, has_header=column != "2")[column]))
    assert len(set(get_descriptions(preset, labels))) == len(load_task(preset).classes)


@pytest.mark.parametrize("preset", PRESET_PATHS)
def test_preset_descriptions_fit_clip_context_with_learned_tokens(preset):
    tokenizer = pytest.importorskip("open_clip.tokenizer").SimpleTokenizer()
    for entry in load_task(preset).classes.values():
        assert len(tokenizer.encode(entry.description)) + 2 + 16 <= 77


def test_prompt_table_matches_by_name_not_by_row(tmp_path):
    table = tmp_path / "prompts.csv"
    table.write_text(
        'Prompt,Classnames\n"Pink, solid",Lung Squamous Cell Carcinoma\nGlands,Lung Adenocarcinoma\nOdd,X\n'
    )
    assert get_descriptions(table, ["LUAD", "LUSC", "x"]) == ["Glands", "Pink, solid", "Odd"]
    with pytest.raises(InputError, match=r"no class '0', '1'; it has 'Lung Squamous"):
        get_descriptions(table, ["0", "1"])


def test_trailing_signs_distinguish_classes(tmp_path):
    task = tmp_path / "task.toml"
    text = '[classes."HER2+"]\r\ndescription = "plus"\r\n[classes."HER2-"]\r\ndescription = "minus"'
    task.write_text(text, encoding="utf-8-sig")
    assert get_descriptions(task, ["her2-", "her2+"]) == ["minus", "plus"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.toml", "", "no keywords and no classes"),
        ("t.toml", "[classes.a\n", "line 1"),
        ("t.toml", '[classes.a]\ndescripton = "x"', "classes.a.descripton"),
        ("t.toml", '[classes.a]\nlike = "x"', "classes.a.like"),
        ("t.toml", '[classes.a]\ndescription = " "', "classes.a.description"),
        ("t.toml", '[classes.a]\naliases = ["b"]', "'a' and 'b' both match 'a'"),
        (
            "t.toml",
            '[classes.a]\naliases = ["b"]\n[classes.c]\naliases = ["B"]',
            "'b' matches both 'a' and 'c'",
        ),
        pytest.param("t.toml", "#" * 2**21, "too large", id="large"),
        ("t.csv", "Prompt,Classnames\nx,a\ny,a", "row 3"),
        ("t.csv", "Prompt,Classnames\nx,a\n,b", "row 3"),
        ("t.csv", "text,class\nx,a\ny,b", "one Prompt and one Classnames column"),
    ],
)
def test_invalid_task_error_names_the_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message) as exception_info:
        get_descriptions(tmp_path / name, ["a", "b"])
    assert name in str(exception_info.value)


def test_unknown_task_name_lists_presets():
    with pytest.raises(InputError, match="camelyon16, nsclc, rcc, ubc-ocean"):
        load_task("lung")
