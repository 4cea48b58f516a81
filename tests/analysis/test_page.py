"""The report's page, in a browser. Each page is generated and loaded once, for all its tests."""

import contextlib
import json
import shutil
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.metrics import confusion_matrix, precision_score, recall_score
from support import RIDGE_OPTIONS, Project
from tasks import make_shifts, write_project

from vent.pipeline.runs.run import Run

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
# Kiosk mode has no toolbar or tabs to render.
CHROMIUM_ARGUMENTS = [
    "--kiosk",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
]
# A name that HTML and Plotly would interpret as markup unless it is escaped.
MARKUP_NAME = "</script><b>bold</b><img src=x onerror=alert(1)>$x$"
PHONE_WIDTH = 390
TIMEOUT_MS = 120_000  # Playwright's defaults are too short on a loaded machine.
# Returns, for each rendered chart, its minimum font size and its plot area's size in pixels, the
# tick labels that overlap the previous one, and the titles that overflow the chart.
MEASURE_CHARTS_SCRIPT = """plots => plots.map(plot => {
  const selectVisible = selector => [...plot.querySelectorAll(selector)].filter(
    element => element.textContent && element.checkVisibility({opacityProperty: true}));
  const getBounds = element => element.getBoundingClientRect();
  const getFontSize = text =>
    parseFloat(getComputedStyle(text).fontSize) * Math.hypot(text.getCTM().a, text.getCTM().b);
  const overlapsPrevious = tick => {
    if (!tick.previousSibling?.matches("g")) return false;
    if (/rotate\\((?!0|-?90)/.test(tick.firstChild.getAttribute("transform"))) return false;
    const [left, right] = [tick.previousSibling, tick].map(getBounds);
    return Math.min(left.right, right.right) - Math.max(left.left, right.left) > 1
      && Math.min(left.bottom, right.bottom) - Math.max(left.top, right.top) > 3;
  };
  const overflowsChart = text => getBounds(text).right > getBounds(plot).right + 1;
  const getText = element => element.textContent;
  return {
    title: plot.previousSibling.textContent,
    min_font_size: Math.min(...selectVisible("text").map(getFontSize).filter(Boolean)),
    width: plot._fullLayout._size.w,
    height: plot._fullLayout._size.h,
    overlapping_ticks: selectVisible(".xtick, .ytick").filter(overlapsPrevious).map(getText),
    overflowing_titles: selectVisible(".xtitle, .annotation").filter(overflowsChart).map(getText),
  };
})"""


@pytest.fixture(scope="module")
def browser():
    """A browser context whose window stays open, as each new window takes seconds of CPU time."""
    if CHROMIUM_PATH is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, args=CHROMIUM_ARGUMENTS
        )
        context = chromium.new_context(has_touch=True)
        context.new_page()
        yield context


@contextlib.contextmanager
def open_report(browser, project, width=PHONE_WIDTH):
    """Yield the rendered page of a project's report. An error, dialog or request fails the test."""
    violations = []

    def record_console_error(message):
        if message.type == "error":
            violations.append(message.text)

    def record_request(request):
        if not request.is_navigation_request():
            violations.append(request)

    page = browser.new_page()
    page.set_viewport_size({"width": width, "height": 800})
    page.set_default_timeout(TIMEOUT_MS)
    page.on("pageerror", violations.append)
    page.on("dialog", violations.append)
    page.on("console", record_console_error)
    page.on("request", record_request)
    page.goto((project / "report.html").as_uri())
    page.wait_for_selector("body[data-drawn]")
    yield page
    page.close()
    assert not violations


def get_figure(page, title):
    return page.locator("figure", has=page.locator("figcaption", has_text=title))


def get_viewer_values(page, trace_name):
    script = "(plot, name) => plot.data.find(trace => trace.name === name).y"
    return page.locator("#viewer .plot").evaluate(script, trace_name)


def read_value_table(figure):
    """Return the cells under each heading of a figure's table of values."""
    if figure.locator("details").get_attribute("open") is None:
        figure.locator("summary").press("Enter")
    figure.locator("th").first.wait_for(state="attached")
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    headings, *rows = figure.locator("tr").evaluate_all(script)
    assert len(set(headings)) == len(headings)
    return dict(zip(headings, map(list, zip(*rows, strict=True)), strict=True))


def read_hover_text(page):
    plot = page.locator("#viewer .plot")
    plot.locator(".nsewdrag").first.hover(force=True)
    plot.locator(".hoverlayer .legendtext").first.wait_for()
    return plot.locator(".hoverlayer .legendtext").all_text_contents()


def show_sequence(page, sequence_id):
    page.fill("#sequence-id", str(sequence_id))
    page.press("#sequence-id", "Enter")
    expect(page.locator("#viewer figcaption")).to_contain_text(f" {sequence_id}")


def assert_fits_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    for measurement in page.locator(".plot").evaluate_all(MEASURE_CHARTS_SCRIPT):
        assert measurement["min_font_size"] >= 10, measurement
        assert measurement["width"] >= 180, measurement
        assert measurement["height"] >= 150, measurement
        assert not measurement["overlapping_ticks"], measurement
        assert not measurement["overflowing_titles"], measurement


def test_renders_data_without_runs(browser, simulated_project):
    simulated_project.run("report")
    with open_report(browser, simulated_project, width=1280) as page:
        assert page.locator(".figures .plot:has(.main-svg)").count() == 7
        expected = simulated_project.read_table("data/train.csv")["u_in"][:80]
        assert get_viewer_values(page, "u_in") == expected.to_list()
        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def make_history(run, fold):
    """Return two epochs for each fold but fold 1."""
    epochs = [] if fold == 1 else [1, 2]
    return [{"epoch": epoch, "loss": fold + 1 / epoch, "seconds": 1} for epoch in epochs]


class TestVentilator:
    """The run `good`, and four copies of the run `poor` that have long names."""

    POOR_NAMES = tuple(
        f"a-wider-network-with-more-dropout-and-lagged-features-{i}" for i in range(4)
    )

    @pytest.fixture(scope="class")
    @classmethod
    def project(cls, _ridge_template, tmp_path_factory):
        project = Project(tmp_path_factory.mktemp("ventilator"))
        shutil.copytree(_ridge_template.directory, project.directory, dirs_exist_ok=True)
        for name in cls.POOR_NAMES:
            shutil.copytree(project / "work/runs/poor", project / "work/runs" / name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Run, "read_history", make_history)  # The ridge estimator has no epochs.
            project.run("report", "good", *cls.POOR_NAMES, "--breath=7")
        return project

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, browser, project):
        with open_report(browser, project) as page:
            assert page.locator("#viewer figcaption").inner_text().startswith("Breath 7:")
            yield page

    def test_every_checkbox_and_value_table_is_keyboard_accessible(self, project, page):
        script = "controls => controls.map(item => item.tabIndex === 0 && item.checkVisibility())"
        is_focusable = page.locator("figure input, figure summary").evaluate_all(script)
        assert len(is_focusable) > 40
        assert all(is_focusable)
        figure = get_figure(page, "Final MAE, by R and C")
        figure.get_by_label("good").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
        expect(figure.locator(".barlayer .trace")).to_have_count(4)
        expected = [row["final_mae"] for row in project.run_json("score", "good")["by_lung"]]
        assert list(map(float, read_value_table(figure)["good"])) == pytest.approx(expected, 1e-5)

    def test_learning_curve_table_has_a_fold_column(self, page):
        table = read_value_table(get_figure(page, "Training loss"))
        rows = [
            row for row in zip(table["fold"], table["epoch"], table["good"], strict=True) if row[2]
        ]
        assert rows == [("0", "1", "1"), ("0", "2", "0.5"), ("2", "1", "3"), ("2", "2", "2.5")]

    def test_viewer_controls_select_by_id_category_and_score(self, project, page):
        project.run("export", "good", "--out", "export")
        steps = project.read_table("export/oof.csv").join(
            project.read_table("data/train.csv"), "id"
        )
        mae = (pl.col("final") - pl.col("pressure")).abs().mean()
        worst_first = (
            steps.group_by("breath_id", "R", "C").agg(mae=mae).sort("mae", descending=True)
        )

        def assert_displays(breath_id):
            expect(page.locator("#viewer figcaption")).to_contain_text(f"Breath {breath_id}:")
            breath = steps.filter(breath_id=breath_id)
            for trace_name, column in (("good", "final"), ("true pressure", "pressure")):
                expected = breath[column].to_list()
                assert get_viewer_values(page, trace_name) == pytest.approx(expected, abs=1e-3)

        show_sequence(page, worst_first["breath_id"][7])
        page.click("#next")
        assert_displays(worst_first["breath_id"][8])
        page.select_option("#category", "R 20, C 20")
        assert_displays(worst_first.filter(R=20, C=20)["breath_id"][0])
        page.select_option("#order", "best")
        assert_displays(worst_first.filter(R=20, C=20)["breath_id"][-1])
        unlisted_id = worst_first.filter(R=5)["breath_id"][0]
        show_sequence(page, unlisted_id)
        assert_displays(unlisted_id)
        assert page.url.endswith(f"#{unlisted_id}/0")
        page.fill("#sequence-id", "999")
        page.click("#go")
        expect(page.locator("#message")).to_contain_text(f"{self.POOR_NAMES[-1]} --breath 999")

        assert read_value_table(page.locator("#viewer"))["step"] == list(map(str, range(80)))
        page.locator("#viewer").get_by_label("good", exact=True).press("Space")
        script = (
            "plot => plot.data.filter(trace => trace.visible === false).map(trace => trace.name)"
        )
        assert set(page.locator("#viewer .plot").evaluate(script)) == {"good", "good, error"}

    def test_long_run_names_fit_a_phone(self, project, page):
        assert page.locator(".plot").count() > 15
        assert_fits_phone(page)
        score_text = f"{project.run_json('score', 'poor')['final_mae']:.4f}"
        score_bounds = page.locator("td", has_text=score_text).first.bounding_box()
        assert score_bounds["x"] + score_bounds["width"] <= PHONE_WIDTH

    def test_swipe_on_a_chart_scrolls_the_page(self, page):
        chart = get_figure(page, "Final MAE, by step").locator(".plot")
        chart.scroll_into_view_if_needed()
        chart_top = chart.bounding_box()["y"]
        range_script = "plot => plot.layout.xaxis.range"
        initial_range = chart.evaluate(range_script)
        initial_scroll_offset = page.evaluate("scrollY")
        session = page.context.new_cdp_session(page)
        for distance in range(0, 161, 20):
            event_type = "touchMove" if distance else "touchStart"
            points = [{"x": 200 - distance / 4, "y": chart_top + 250 - distance}]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function(f"() => scrollY > {initial_scroll_offset + 80}")
        assert chart.evaluate(range_script) == initial_range


def format_site(index):
    return f"site-{index:02}".ljust(38, "x")


class TestIrregularTable:
    """Sixty sites, of which the last has the fewest steps and the largest errors."""

    @pytest.fixture(scope="class")
    @classmethod
    def train(cls):
        site_indices, steps = np.divmod(np.arange(60 * 12 - 3), 12)
        rng = np.random.default_rng(0)
        table = pl.DataFrame(
            {
                "unit": site_indices,
                "tick": 100 + 5 * steps,
                "site": map(format_site, site_indices),
                "load": rng.uniform(0, 0.1, len(steps)).round(4),
                "heat": rng.normal(size=len(steps)).round(3),
                "pressure": (101325 + rng.normal(size=len(steps))).round(2),
                "strain": np.where(steps % 4, np.nan, rng.normal(size=len(steps)).round(2) / 1e3),
            }
        )
        table[400, "load"] = 999999
        table[[13, 15], "heat"] = None
        return table.fill_nan(None)

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, browser, train, tmp_path_factory):
        task = {
            "sequence": "unit",
            "order": "tick",
            "inputs": ["load", "heat", "site"],
            "targets": ["pressure", "strain"],
            "by": {"site": ["site"]},
        }
        heat = pl.when(pl.int_range(pl.len()) % 10 == 0).then("heat")
        test = train.filter(pl.col("unit") >= 10).head(500).with_columns(heat=heat)
        project = write_project(Project(tmp_path_factory.mktemp("sites")), task, train, test)
        for name, error in (("a", 1), ("b", 2)):
            pressure = pl.col("pressure") + error * (1 + 9 * pl.col("unit").eq(59))
            strain = pl.col("strain").fill_null(0) + error / 1e4
            project.write_table("oof.csv", train.select("unit", "tick", pressure, strain))
            project.run("import", name, "--oof", "oof.csv")
        project.run("report", "a", "b")
        with open_report(browser, project) as page:
            yield page

    def test_breakdown_counts_sequences_in_categories_that_both_tables_share(self, page):
        table = read_value_table(get_figure(page, "Sequences by site (the largest 40 of 60)"))
        assert len(table[""]) == 40
        assert set(table["training"]) == {f"{1 / 60:.6g} (1)"}
        assert set(table["test"]) == {f"{1 / 42:.6g} (1)"}

    def test_score_breakdown_includes_the_worst_category(self, page):
        table = read_value_table(get_figure(page, "MAE, by site (the worst 40 of 60)"))
        assert table[""][0] == f"site {format_site(59)}"
        assert float(table["a"][0]) == pytest.approx((10 + 1e-4) / 2, rel=1e-3)
        assert all(table["a"] + table["b"])

    def test_distribution_gives_the_fractions_of_empty_cells(self, page):
        table = read_value_table(get_figure(page, "heat at the scored steps"))
        assert list(table) == ["heat", "training (0.279% empty)", "test (90% empty)"]
        assert sum(map(float, table["test (90% empty)"])) == pytest.approx(0.1)

    def test_each_target_has_its_own_score_axis(self, page):
        figure = get_figure(page, "MAE, by target")
        script = "bars => bars.map(bar => bar.getBoundingClientRect().width)"
        bar_widths = figure.locator(".barlayer .point path").evaluate_all(script)
        assert len(bar_widths) == 4
        assert min(bar_widths) > 50
        assert list(map(float, read_value_table(figure)["b"])) == pytest.approx([2.226, 2e-4], 0.01)

    def test_viewer_gives_the_values_of_the_file_with_their_order_and_target(self, train, page):
        show_sequence(page, 1)
        table = read_value_table(page.locator("#viewer"))
        sequence = train.filter(unit=1)
        for heading in ("tick", "load", "heat", "true value: pressure", "true value: strain"):
            values = [float(text) if text else None for text in table[heading]]
            assert values == sequence[heading.split()[-1]].to_list()
        assert list(map(float, table["b: pressure"])) == pytest.approx(
            sequence["pressure"] + 2, abs=1e-3
        )
        assert "120" in page.locator("#viewer .xtick").all_text_contents()
        hover_texts = read_hover_text(page)
        assert any(
            f"true value: pressure : {value}" in hover_texts for value in sequence["pressure"]
        )
        assert any(text.startswith("a: strain") for text in hover_texts)

    def test_viewer_marks_values_between_empty_cells(self, page):
        show_sequence(page, 1)
        assert page.locator("#viewer .xy2 .point").count() == 10  # heat
        assert page.locator("#viewer .xy5 .point").count() == 3  # the labels of strain

    def test_pasted_address_shows_its_sequence(self, page):
        page.goto(page.url.split("#")[0] + "#17/0")
        expect(page.locator("#viewer figcaption")).to_contain_text("Sequence 17:")
        expect(page.locator("#controls")).to_be_in_viewport()
        page.goto(page.url.split("#")[0] + "#99/0")
        expect(page.locator("#message")).to_contain_text("--sequence 99")

    def test_long_categories_fit_a_phone(self, page):
        assert_fits_phone(page)


class TestClasses:
    """Two class targets beside a number, ordered by time. Names of every kind contain markup."""

    STATE = f"{MARKUP_NAME}state"
    SEQUENCE_ID = f"{MARKUP_NAME}7"

    @pytest.fixture(scope="class")
    @classmethod
    def project(cls, tmp_path_factory):
        names = {name: MARKUP_NAME + name for name in ("shift", "flow", "crew", "state")}
        table = make_shifts().with_columns(
            (MARKUP_NAME + pl.col("shift", "state").cast(pl.String)).name.keep(),
            crew=MARKUP_NAME + (pl.col("shift") % 2).cast(pl.String),
            tick=datetime(2026, 3, 1) + pl.duration(hours="tick"),
        )
        table = table.rename(names)
        task = {
            "id": "key",
            "sequence": names["shift"],
            "order": "tick",
            "inputs": [names["flow"], names["crew"], "heat"],
            "targets": [cls.STATE, "alarm", "power"],
            "by": {MARKUP_NAME: [names["crew"]]},
        }
        project = write_project(Project(tmp_path_factory.mktemp("classes")), task, table, table)
        project.run("cv", "--name=a", *RIDGE_OPTIONS)
        project.run("importance", "a")
        project.run("export", "a", "--out", "export")
        path = project / "work/runs/a/run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"preset": MARKUP_NAME}))
        project.run("report", "--sequence", cls.SEQUENCE_ID)
        return project

    @pytest.fixture(scope="class")
    @classmethod
    def steps(cls, project):
        """The training table with each step's `predicted` state."""
        oof = project.read_table("export/oof.csv").sort("key")
        train = project.read_table("data/train.csv")
        classes = train[cls.STATE].drop_nulls().unique().sort()
        probabilities = np.stack([oof[f"final_{cls.STATE}={name}"] for name in classes], axis=1)
        return train.with_columns(predicted=classes.gather(probabilities.argmax(axis=1)))

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, browser, project):
        with open_report(browser, project) as page:
            yield page

    def test_confusion_precision_and_recall_equal_those_of_scikit_learn(self, steps, page):
        labels, predicted = steps.drop_nulls(self.STATE)[self.STATE, "predicted"]
        classes = sorted(set(labels))
        table = read_value_table(get_figure(page, f"Confusion matrix of {self.STATE}"))
        assert table.pop("true \\ predicted") == list(table) == classes
        counts = np.array(list(table.values()), int).T
        assert counts.tolist() == confusion_matrix(labels, predicted).tolist()
        for title, compute_scores in (("Precision", precision_score), ("Recall", recall_score)):
            table = read_value_table(get_figure(page, f"{title} of {self.STATE}"))
            expected = compute_scores(labels, predicted, average=None)
            assert list(map(float, table["a"])) == pytest.approx(expected, rel=1e-5)
        assert get_figure(page, "Confusion matrix of alarm").count() == 1
        assert get_figure(page, "Training loss").count() == 0

    def test_viewer_draws_the_true_and_the_predicted_classes_as_bands(self, steps, page):
        show_sequence(page, f"{MARKUP_NAME}0")
        sequence = steps.filter(pl.col(f"{MARKUP_NAME}shift") == f"{MARKUP_NAME}0")
        table = read_value_table(page.locator("#viewer"))
        assert table[f"true: {self.STATE}"] == sequence[self.STATE].fill_null("").to_list()
        assert table[f"a: {self.STATE}"] == sequence["predicted"].to_list()
        assert table["true: alarm"] == sequence["alarm"].to_list()
        assert list(map(float, table["true value: power"])) == sequence["power"].to_list()
        assert page.locator("#viewer .hm image").count() == 4
        script = "plot => plot.data.find(trace => trace.type === 'heatmap').z[0]"
        indices = steps[self.STATE].rank("dense").head(len(sequence)) - 1
        assert page.locator("#viewer .plot").evaluate(script) == indices.to_list()
        assert page.locator("#viewer .legend .swatch").count() == 5
        assert any(text.startswith("a: alarm : ") for text in read_hover_text(page))

    def test_viewer_has_times_on_its_axis(self, page):
        assert read_value_table(page.locator("#viewer"))["tick"][1] == "2026-03-01 01:00:00"
        assert "Mar 1, 2026" in "".join(page.locator("#viewer .xtick").all_text_contents())

    def test_markup_in_names_stays_text(self, page):
        page.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
        page.wait_for_function("() => !document.querySelector('details div:empty')")
        assert page.locator("main b, main img, main script, main [style*=bold]").count() == 0
        assert page.locator(".vent td", has_text=MARKUP_NAME).count() == 1
        assert page.locator("#category option", has_text=MARKUP_NAME).count() == 2
        for title in ("Importance in a", f"Confusion matrix of {self.STATE}"):
            assert get_figure(page, title).locator(".ytick", has_text="</script><b>").count()

    def test_fits_a_phone(self, page):
        assert_fits_phone(page)
