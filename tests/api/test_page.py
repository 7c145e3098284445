"""The page in Chromium, over stored studies. test_serve.py drives it against real ones."""

import json
import re
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect

from paceline.search.plots import KINDS
from paceline.search.spec.study_spec import parse_spec
from tests.api import made_up
from tests.api.served import chromium, drop_file, sign_in
from tests.api.stand_in import SPEC, TOKEN
from tests.search import written

pytestmark = pytest.mark.needs_program("chromium")
expect.set_options(timeout=60_000)

MARKUP = '<img src=x onerror="document.title=1"><a href="/x">x</a>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    """Fails a test whose page throws, or asks anything of another address."""
    page, faults = browser.new_page(viewport={"width": 1300, "height": 3000}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.removeprefix("blob:").startswith(url) or faults.append(request.url))
    page.route("**/plotly.js", lambda route: route.abort())
    sign_in(page, url, TOKEN)
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def plotted(page):
    """Plotly takes seconds to start, so only these tests get it."""
    page.unroute("**/plotly.js")


def test_a_finished_study_shows_its_winner_plots_and_trials_and_text_stays_text(page, plotted):
    study = made_up.study("demo", 40, "stopped")
    written.end(study, written.start(study), "failed", (), reason=MARKUP)
    made_up.crown(study, classes=(MARKUP, "cat"))
    made_up.beat(study, 40, "failed", MARKUP)
    page.get_by_role("link", name="demo").click()

    expect(page.locator(".tiles")).to_contain_text("2.31% ± 0.12%")
    expect(page.locator(".best")).to_contain_text(f"Winner: trial {study.attrs()['result']['winner']}")
    expect(page.locator("p.alert:visible")).to_have_text(MARKUP)
    for kind in KINDS:
        expect(page.locator(f".{kind} .main-svg").first).to_be_visible()
    expect(page.locator(".confusion")).to_contain_text(MARKUP)

    for _ in range(2):
        page.get_by_role("button", name="trial", exact=True).click()
        expect(page.locator("th[aria-sort]")).to_have_text("trial")
    page.get_by_role("button", name="Trial 40", exact=True).click()
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    assert page.locator("main img, main a[href='/x']").count() == 0
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".trials tbody td").first).to_have_text("25")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert len(Path(download.value.path()).read_text().splitlines()) == 42


def test_a_study_is_followed_stopped_resumed_copied_and_deleted(page, service):
    study = made_up.study("demo", 0, "running", budget=10)
    page.get_by_role("link", name="demo").click()
    expect(page.locator(".tiles")).to_contain_text("0 / 10")
    made_up.beat(study, 0)
    with page.expect_response("**/stop"):
        page.get_by_role("button", name="Stop").click()
    assert study.attrs()["stop"] == "token"
    made_up.add_trial(study, 0)
    made_up.beat(study, 1, "stopped")
    expect(page.locator(".tiles")).to_contain_text("1 / 10")

    page.get_by_role("button", name="Resume").click()
    page.get_by_label("Trials in all").fill("20")
    page.get_by_role("button", name="Resume study").click()
    expect(page.locator("h1 .pill")).to_have_text("queued")
    assert study.spec.budget.trials == 20

    page.get_by_role("link", name="Copy").click()
    page.get_by_role("button", name="Start study").click()
    expect(page.locator("h1")).to_contain_text("demo-2")
    assert service.studies.get("demo-2").spec == study.spec.model_copy(update={"name": "demo-2"})
    for button in ("Stop", "Delete", "Delete study"):
        page.get_by_role("button", name=button, exact=True).click()
    expect(page.locator(".studies .name")).to_have_text(["demo"])


def drop(page, name="visits.csv", content=None):
    file = {"name": name, "mimeType": "text/csv", "buffer": (content or made_up.table()).encode()}
    drop_file(page, file)


def choose(page, name, option):
    page.get_by_role("combobox", name=name).select_option(option)


def start(page):
    page.get_by_role("button", name="Start study").click()


def test_a_file_becomes_a_study_with_no_yaml(page, service):
    page.get_by_role("link", name="New study").click()
    start(page)
    expect(page.get_by_role("alert")).to_have_text("Drop a file, or start from a preset.")
    drop(page, "访问.csv", made_up.table().replace("Bath", "<img src=x>"))
    expect(page.locator(".rows tbody tr")).to_have_count(5)
    expect(page.get_by_role("alert")).to_be_hidden()
    choose(page, "Label", "cost")
    expect(page.locator(".rows thead")).to_contain_text("towncategory, of 3")
    expect(page.locator("form")).to_contain_text(re.compile("Modelmlp.*Taskregression.*at most \\d.*eta[\\d.]+ to"))
    assert page.locator("main img").count() == 0

    page.get_by_label("Name", exact=True).fill("my study")
    start(page)
    expect(page.get_by_role("alert")).to_contain_text("name: use up to 63 letters")
    page.get_by_label("Name", exact=True).fill("2024")
    page.get_by_text("Edit as YAML").click()
    expect(page.get_by_label("Spec")).to_have_value(re.compile("^name: '2024'\nmodel: mlp"))
    shown = page.get_by_label("Spec").input_value()
    start(page)
    expect(page.locator(".title").first).to_contain_text("mlp on 访问.csv")
    assert service.studies.get("2024").spec == parse_spec(yaml.safe_load(shown))


def test_a_study_uses_the_file_that_is_shown_or_does_not_start(page, service):
    page.get_by_role("link", name="New study").click()
    choose(page, "Start from", "digits")
    drop(page, "broken.npz")
    expect(page.get_by_role("alert")).to_contain_text("broken.npz")
    with page.expect_response("**/drafts"):
        start(page)
    expect(page.get_by_role("status")).to_contain_text("broken.npz was refused")

    drop(page, "first.csv", made_up.table().replace("outcome", "label"))
    expect(page.get_by_role("status")).to_have_text("Data: first.csv")
    choose(page, "Start from", "mnist-dbn")
    expect(page.locator("form")).to_contain_text("Modeldbn")
    expect(page.get_by_role("status")).to_have_text("Data: first.csv")

    held = []
    page.route("**/datasets", lambda route: held.append(route))
    drop(page, "second.csv", made_up.table(160).replace("outcome", "label"))
    start(page)
    expect(page.get_by_role("button", name="Start study")).to_have_attribute("aria-busy", "true")
    assert service.studies.all() == []
    held[0].continue_()
    expect(page.locator(".title").first).to_contain_text("dbn on second.csv")
    assert [study.name for study in service.studies.all()] == ["second"]


def test_a_draft_survives_and_a_name_that_is_taken_is_refused(page, service, client):
    client.post("/studies", json=SPEC)
    page.get_by_role("link", name="New study").click()
    choose(page, "Start from", "digits")
    page.get_by_text("Edit as YAML").click()
    expect(page.get_by_label("Spec")).to_have_value(re.compile("^name: digits"))
    page.get_by_label("Spec").fill(text := json.dumps(SPEC, indent="\t"))
    choose(page, "Start from", "usps")
    expect(page.get_by_label("Name", exact=True)).to_have_value("usps")
    choose(page, "Start from", "digits")
    expect(page.get_by_label("Spec")).to_have_value(text)
    page.reload()
    expect(page.get_by_label("Spec")).to_have_value(text)
    page.get_by_role("link", name="Studies").click()
    page.go_back()
    expect(page.get_by_label("Spec")).to_have_value(text)

    start(page)
    expect(page.get_by_role("alert")).to_contain_text("study demo exists")
    page.get_by_label("Name", exact=True).fill("other")
    start(page)
    expect(page.locator("h1")).to_contain_text("other")
    assert service.studies.get("other").spec == parse_spec(SPEC | {"name": "other"})


def test_the_winner_the_best_run_and_the_stored_model_are_told_apart(page, service):
    study = written.admit(budget={"trials": 9, "target": 0.2})
    written.add(study, losses=[0.2]), written.add(study, losses=[0.3])
    written.crown(study, 1, {})
    written.set_state(study, "finished")
    page.get_by_role("link", name="demo").click()
    expect(page.locator("h1")).to_contain_text("met its target")
    expect(page.locator(".tiles")).to_contain_text(re.compile("Best single run0.2000val_loss of trial 0.*1 seed ·"))
    expect(page.locator(".best")).to_contain_text(re.compile("Winner: trial 1.*best single run is trial 0"))
    expect(page.locator(".trials .tag")).to_have_text(["best run", "winner"])

    page.get_by_role("button", name="Resume").click()
    page.get_by_role("button", name="Resume study").click()
    expect(page.locator("h1 .pill")).to_have_text("queued")
    assert (study.spec.budget.trials, study.spec.budget.target) == (9, None)
    written.add(study, losses=[0.1])
    written.set_state(study, "stopped")
    expect(page.locator(".best")).to_contain_text(re.compile("Best trial so far: trial 2.*still those of trial 1"))
    expect(page.locator(".tiles")).to_contain_text("10.00%of trial 1's model")
    expect(page.get_by_role("button", name="Download trial 1's model")).to_be_visible()

    written.crown(study, 2, {})
    result, ensemble = study.attrs()["result"], {"trials": [2, 0, 2], "value": 0.08, "seeds_value": 0.09}
    study.set("result", result | {"best": result["best"] | {"ensemble": ensemble}})
    expect(page.locator(".best")).to_contain_text("The model is an ensemble of trial 0, trial 2")
    expect(page.get_by_role("button", name="Download the ensemble of 2 trials")).to_be_visible()


def test_a_training_functions_study_shows_its_own_parameters_and_metrics(page, plotted, service):
    study = service.studies.admit(parse_spec({"name": "demo", "train": "a.py:objective", "objective": "val_error"}))
    for number in range(6):
        own = {"eta": 0.02 * (number + 1)} | ({"p_s": 0.1 * number} if number % 2 else {})
        written.end(study, written.start(study, **own), losses=[9 - number])
    written.crown(study, 5, {}, model="")
    study.set("result", study.attrs()["result"] | {"best": study.attrs()["result"]["best"] | {"test_error": None}})
    written.set_state(study, "finished")
    page.get_by_role("link", name="demo").click()
    expect(page.locator(".trials thead")).to_contain_text("val_errorepochsetap_s")
    expect(page.locator(".best")).to_contain_text("Winner: trial 5")
    expect(page.locator(".slices")).to_contain_text("p_s")
    assert not re.search("%|Test", page.locator(".tiles").inner_text()) and "undefined" not in page.inner_text("main")
    assert page.get_by_role("button", name=re.compile("Predict|model")).count() == 0


def test_a_running_trials_dialog_follows_it_to_its_end(page, plotted):
    study = written.admit()
    written.set_state(study, "running")
    number = written.start(study)
    page.get_by_role("link", name="demo").click()
    page.get_by_role("button", name="Trial 0", exact=True).dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("Its curve appears after its first epoch")
    assert page.locator("dialog").count() == 1
    written.set_state(study, "running")  # renews the lease
    study.set_live_curves({number: {"val_loss": [0.9, 0.5]}})
    expect(page.locator("dialog .scatterlayer .point")).to_have_count(2)
    written.end(study, number)
    expect(page.locator("dialog .pill")).to_have_text("complete")
    expect(page.locator("dialog .scatterlayer .point")).to_have_count(6)


def test_a_study_that_diverged_points_at_eta_and_offers_a_copy(page):
    study = written.admit(budget={"trials": 3})
    for _ in range(3):
        written.add(study, "diverged", [None])
    written.set_state(study, "failed", "no trial completed (3 diverged)")
    page.get_by_role("link", name="demo").click()
    expect(page.locator("p.alert:visible")).to_contain_text("lower params.eta")
    expect(page.get_by_role("link", name="Copy and change")).to_be_visible()
    assert page.get_by_role("button", name="Resume").count() == page.get_by_role("progressbar").count() == 0
    page.get_by_role("button", name="Trial 0", exact=True).click()
    expect(page.get_by_role("dialog")).to_contain_text("It diverged in its first epoch")
    expect(page.locator("dialog .plot")).to_be_hidden()


def test_the_table_keeps_the_focus_and_its_csv_follows_its_filter(page):
    study = made_up.study("demo", 12, "running", budget=20)
    page.get_by_role("link", name="demo").click()
    page.get_by_role("button", name="eta", exact=True).press("Enter")
    expect(page.locator("th[aria-sort] button:focus")).to_have_text("eta")
    page.get_by_role("button", name="Trial 3", exact=True).focus()
    made_up.add_trial(study, 12)
    expect(page.locator(".trials tbody tr")).to_have_count(13)
    expect(page.get_by_role("button", name="Trial 3", exact=True)).to_be_focused()

    choose(page, "State", "pruned")
    pruned = sorted((t for t in study.trials() if t.state == "pruned"), key=lambda trial: trial.params["eta"])
    expect(page.locator(".trials tbody td:first-child")).to_have_text([str(trial.number) for trial in pruned])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = Path(download.value.path()).read_text().splitlines()[1:]
    assert [int(row.partition(",")[0]) for row in rows] == [trial.number for trial in pruned]


def test_the_history_shows_before_plotly_and_opens_its_trials_but_not_from_the_end_of_its_line(page):
    study = written.admit()
    written.add(study, losses=[0.2]), written.add(study, "pruned", [0.9]), written.add(study, "pruned", [0.8])
    held = []
    page.route("**/plotly.js", lambda route: held.append(route))
    page.get_by_role("link", name="demo").click()
    expect(page.locator(".history .sketch")).to_have_text("0.9000val_loss0.20000trial2")
    assert page.locator(".sketch path").last.get_attribute("d") == "M0 1h0H1V1"
    page.wait_for_timeout(100)
    held[0].continue_()
    expect(page.locator(".history .scatterlayer .point")).to_have_count(3)
    assert page.locator(".sketch").count() == 0
    pruned, best = (page.locator(".history .scatterlayer .point").nth(n).bounding_box() for n in (1, 2))
    page.mouse.click(pruned["x"] + 3, best["y"] + 3, delay=100)
    page.wait_for_timeout(400)
    assert page.locator("dialog").count() == 0
    page.mouse.click(best["x"] + 3, best["y"] + 3, delay=100)
    expect(page.get_by_role("dialog")).to_contain_text("Trial 0")


def test_two_studies_are_compared_and_no_screen_is_wider_than_a_phone(page, plotted):
    long = "x" * 63
    written.add(made_up.study(long, 4, "stopped"), losses=[2.7e28])
    made_up.study("demo", 6)
    page.set_viewport_size({"width": 390, "height": 4000})

    def fits(selector):
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390

    fits(".studies tbody tr:nth-child(2)")
    assert page.locator(".studies").bounding_box()["width"] < 390
    page.get_by_role("link", name=long).click()
    fits(".parallel .main-svg")
    expect(page.locator(".trials")).to_contain_text("2.70e+28")
    page.get_by_role("link", name="Compare").click()
    fits(".main-svg")
    expect(page.get_by_role("row", name="Test error")).to_contain_text("–2.31% ± 0.12%")
    expect(page.locator(".compared").last.locator("tbody tr")).to_have_text(["budget.trials46"])
    page.get_by_role("link", name="New study").click()
    drop(page)
    page.get_by_text("Edit as YAML").click()
    fits(".rows")


def test_a_lost_connection_is_named_and_its_message_goes_when_it_returns(page):
    made_up.study("demo", 3)
    page.get_by_role("link", name="demo").click()
    expect(page.locator(".trials tbody tr")).to_have_count(3)
    page.route("**/studies/**", lambda route: route.abort())
    page.get_by_role("button", name="Download CSV").click()
    expect(page.locator("p.alert:visible")).to_have_text("The service does not answer")
    page.unroute("**/studies/**")
    expect(page.get_by_text("The service does not answer").filter(visible=True)).to_have_count(0)


def test_signing_in_sets_no_cookie_and_a_wrong_token_is_named(page):
    assert page.context.cookies() == []
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill("wrong")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("alert")).to_have_text("That is not this service's token.")
    assert page.evaluate("localStorage.length") == 0
