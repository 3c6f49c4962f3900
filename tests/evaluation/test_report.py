from xml.etree import ElementTree

import numpy as np
import pytest

import dyko
from dyko.cohort.tables import read_table
from dyko.evaluation.diagnostics import generate_result_notes
from dyko.evaluation.results import Results
from dyko.reports.evaluation import compute_confusion_matrices, find_misclassified_slides
from dyko.reports.evaluation_charts import build_roc_chart
from tests.browser import open_browser
from tests.evaluation.cohorts import create_cohort

CLASSES = ["<img src=x onerror=alert(1)>", "=1+1 </script>"]
TAG = "<a href='x'>%{y}</a>"


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    cohort = create_cohort(tmp_path_factory.mktemp("report"), (12, 12), CLASSES, lesion_fraction=0.1)
    labels = cohort.table["label"].tolist()
    cohort.write_labels(
        label=[*labels[:-1], CLASSES[0]], site=list("x" * 12 + "y" * 12)
    )  # the last is mislabeled
    options = {"methods": ["dyko", "simpleshot"], "settings": {"updates": 1}, "folds": 2, "repeats": 1}
    return cohort.evaluate(shots=[3, "all"], tag=TAG, **options)


def test_the_report_works_offline_and_shows_users_text_as_text(evaluation):
    with open_browser(evaluation.report) as session:
        page = session.page

        def get_visible_texts(selector):
            return page.locator(f"section:visible {selector}").all_inner_texts()

        page.wait_for_selector("section:visible .legendtext")
        assert page.inner_text("h1") == f"Evaluation: {CLASSES[0]} vs {CLASSES[1]}"
        assert page.locator(".legendtext").first.text_content() == f"dyko [{TAG}]"
        assert "site alone predicts" in page.inner_text(".warning")
        assert "with the hold-out option set to site" in page.inner_text(".warning")
        assert "`" not in page.inner_text("main")
        assert get_visible_texts(".scores td") == evaluation.results.table().to_numpy().ravel().tolist()
        assert page.locator(".heads tbody tr").count() == 2

        for name, value in {"metric": "log_loss", "level": "patient", "shots": "all"}.items():
            page.select_option(f"#{name}", value)
        assert (
            get_visible_texts(".scores td")
            == evaluation.results.table("log_loss", "patient").to_numpy().ravel().tolist()
        )
        assert get_visible_texts("h2")[3:] == [
            "ROC curves per patient, all shots",
            "Sensitivity, specificity and predictive values per patient, all shots",
            "Reliability per patient, all shots",
            "Confusion matrices per patient, all shots",
            "Slides most often wrong, all shots",
        ]
        page.wait_for_selector("section[data-shots=all][data-level=patient] .legendtext")
        assert page.locator("img, .plot a").count() == 0
    assert (session.errors, session.requests) == ([], [])


def test_a_plot_keeps_its_height_after_a_legend_click_and_a_zoom(evaluation):
    with open_browser(evaluation.report) as session:
        page = session.page
        page.wait_for_selector("section:visible .legendtext")
        for plot in page.locator("section:visible .plot").all():
            svg = plot.locator("svg.main-svg").first
            svg.scroll_into_view_if_needed()
            height = svg.bounding_box()["height"]
            assert height >= 350
            plot.locator(".legendtoggle").first.click()
            page.wait_for_function("plot => plot.data[0].visible === 'legendonly'", arg=plot.element_handle())
            assert svg.bounding_box()["height"] == height

            box = plot.locator(".nsewdrag").bounding_box()
            x_range = plot.evaluate("plot => [...plot.layout.xaxis.range]")
            page.mouse.move(box["x"] + 20, box["y"] + 20)
            page.mouse.down()
            page.mouse.move(box["x"] + 150, box["y"] + 150, steps=3)
            page.mouse.up()
            assert plot.evaluate("plot => plot.layout.xaxis.range") != x_range
            page.set_viewport_size({"width": page.viewport_size["width"] - 10, "height": 900})
            page.wait_for_timeout(300)  # Plotly delays its resize handler
            assert svg.bounding_box()["height"] == plot.bounding_box()["height"] == height
    assert session.errors == []


def test_every_misclassified_slide_can_be_listed(tmp_path):
    cohort = create_cohort(tmp_path, (20, 20))
    cohort.write_labels(label=list("ab" * 20))
    evaluation = cohort.evaluate(shots=[2], folds=2)
    expected = set(evaluation.results.predictions.query("label != prediction")["slide_id"])
    with open_browser(evaluation.report) as session:
        slide_cells = session.page.locator(".misclassified td:first-child:visible")
        assert slide_cells.count() == 15
        assert f"the first 15 of {len(expected)}" in session.page.inner_text("main")
        session.page.click("summary")
        assert set(slide_cells.all_inner_texts()) == expected


def test_figures_are_written_as_svg_and_returned_by_plot(evaluation):
    figures = {path.name: ElementTree.parse(path) for path in evaluation.report.parent.glob("figures/*")}
    assert figures.keys() == {"auc.svg", "reliability.svg", "roc-2.svg"}
    assert all(f"dyko [{TAG}]" in figure.getroot().itertext() for figure in figures.values())
    (axes,) = evaluation.plot("f1", "patient").axes
    expected = evaluation.results.select_scores("f1", "patient")["value"]
    assert [y for curve in axes.containers for y in curve.lines[0].get_ydata()] == expected.tolist()
    assert CLASSES[0] in evaluation.plot("roc", shots=3, positive_class=CLASSES[0]).axes[0].get_title("left")
    with pytest.raises(dyko.InputError, match="`shots` must be one of 3, all, not 4"):
        evaluation.plot("roc", shots=4)


def test_a_notebook_shows_the_scores_with_users_text_escaped(evaluation):
    html = evaluation._repr_html_()
    assert evaluation.results.table().iloc[0, 0] in html
    assert "site alone predicts" in html
    assert "<a " not in html


def test_the_methods_paragraph_states_the_recorded_facts(evaluation):
    paragraph = evaluation.methods_paragraph
    assert paragraph in evaluation.report.with_name("methods.md").read_text()
    for fact in (
        f"24 slides from 24 patients (13 with {CLASSES[0]} and 11 with {CLASSES[1]})",
        "stratified 2-fold cross-validation grouped by patient (seed 0)",
        "3 or all training patients per class",
        "CVPR 2026",
        "Wang et al., 2019",
        "an unrecorded encoder",
        "No validation labels",
    ):
        assert fact in paragraph
    assert "Ilse" not in paragraph


@pytest.mark.parametrize("name", ["methods.md", "figures/auc.svg", "class_scores.csv"])
def test_a_users_file_is_not_replaced(cohort, name):
    (cohort.output / name).parent.mkdir(parents=True)
    (cohort.output / name).write_text("mine")
    with pytest.raises(dyko.InputError, match="already exists"):
        cohort.evaluate()


def test_labels_stay_text_in_the_tables(evaluation):
    path = evaluation.report.with_name("predictions.csv")
    assert ",=1+1" not in path.read_text()
    assert set(read_table(path)["label"]) == set(CLASSES)


def test_the_figures_agree_with_the_scores(evaluation):
    results = evaluation.results
    areas = [np.trapezoid(series.y, series.x) for series in build_roc_chart(results, 3, "slide", 1).series]
    assert areas == pytest.approx(
        results.select_scores("auc", "slide").query("shots == 3")["value"].tolist(), abs=0.01
    )
    for name, counts in compute_confusion_matrices(results, 3, "slide"):
        rows = results.predictions[results.predictions["method"] == name].query("shots == 3")
        assert counts.sum(1).tolist() == [13, 11]
        assert counts.trace() == (rows["label"] == rows["prediction"]).sum()
    mislabeled_slide = {slide["slide_id"]: slide for slide in find_misclassified_slides(results, "all")}[
        "s023"
    ]
    assert (
        mislabeled_slide["error_count"],
        mislabeled_slide["test_count"],
        mislabeled_slide["modal_error"],
    ) == (2, 2, CLASSES[1])


@pytest.mark.parametrize(("information", "collapsed"), [(0.001, True), (0.5, False)])
def test_collapsed_heads_are_reported(evaluation, information, collapsed):
    update = {"diagnostics": {"head_information": information, "head_divergence": 0.0}}
    fits = {
        draw: fit.model_copy(update=update) for draw, fit in evaluation.results.fits[f"dyko [{TAG}]"].items()
    }
    notes = list(generate_result_notes(Results(evaluation.results.design, {"dyko": fits}, "dyko")))
    assert ("The consistency heads of dyko collapsed in 4 of 4 fits." in notes) == collapsed
