"""The page in Chromium, over stored studies. test_serve.py drives it against real ones."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from paceline.search.plots import KINDS
from tests.api import made_up
from tests.api.served import chromium, sign_in
from tests.api.stand_in import TOKEN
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
    page, faults = browser.new_page(viewport={"width": 1300, "height": 2200}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.removeprefix("blob:").startswith(url) or faults.append(request.url))
    sign_in(page, url, TOKEN)
    yield page
    page.close()
    assert faults == []


def test_a_finished_study_shows_its_winner_plots_and_trials_and_text_stays_text(page):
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
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Stop")).to_be_enabled()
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


def test_the_form_takes_a_preset_and_an_upload_and_shows_a_refusal(page, service):
    page.get_by_role("link", name="New study").click()
    page.get_by_label("Preset").select_option("usps")
    page.get_by_label("Name", exact=True).fill("my study")
    page.get_by_role("button", name="Start study").click()
    expect(page.get_by_role("alert")).to_contain_text("name: use up to 63 letters")

    page.get_by_label("Name", exact=True).fill("2024")
    table = {"name": "t.csv", "mimeType": "text/csv", "buffer": b"a,label\n1,x\n2,y\n"}
    with page.expect_response("**/datasets"):
        page.get_by_label("Your own data").set_input_files(table)
    expect(page.get_by_label("Your own data")).to_be_enabled()
    page.get_by_role("button", name="Start study").click()
    expect(page.locator("h1")).to_contain_text("2024")
    spec = service.studies.get("2024").spec
    assert spec.data.path.startswith("upload:") and spec.params["depth"] == 54


def test_signing_in_sets_no_cookie_and_a_wrong_token_is_named(page):
    assert page.context.cookies() == []
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill("wrong")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("alert")).to_have_text("That is not this service's token.")
    assert page.evaluate("localStorage.length") == 0
