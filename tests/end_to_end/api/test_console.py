"""The console, in a browser. `test_access.py` has its routes' refusals."""

import asyncio
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from playwright.sync_api import Error, expect
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from lorafleet import Retention
from lorafleet_store import database
from tests import models
from tests.catalog import add_version
from tests.end_to_end.browser import GREEDY

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script>'
VIEWS = ("Overview", "Adapters", "Requests", "Usage", "Playground")


@pytest.fixture(scope="module")
def bakery(new_tenant, adapter):
    """Its `recipes` has two versions, and serves the second."""
    bakery = new_tenant("bakery")
    bakery.client.model("recipes").push(adapter)
    bakery.client.model("recipes").merge([{"name": "recipes", "scale": -1}])
    return bakery


@pytest.fixture(scope="module")
def prankster(new_tenant, adapter, tmp_path_factory):
    """Its `trap` spells every token as markup, and has markup wherever else it can."""
    folder = shutil.copytree(adapter, tmp_path_factory.mktemp("hostile") / "trap")
    words = {"<|end|>": 0} | {f"{MARKUP}{i}": i for i in range(1, models.VOCAB_SIZE)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel(words, unk_token=f"{MARKUP}1")), eos_token="<|end|>"
    )
    tokenizer.chat_template = (
        "{% if messages[0].content == 'Refuse' %}{{ raise_exception('MARKUP') }}{% endif %}"
    ).replace("MARKUP", MARKUP) + models.CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {MARKUP: 1}))
    prankster = new_tenant("prankster", label=MARKUP)
    prankster.client.model("trap").push(
        folder, labels={"note": MARKUP}, keep=Retention(keep_last=3, keep_for=timedelta(hours=36))
    )
    return prankster


def cells(tab, table):
    rows = tab.page.get_by_role("table", name=table).locator("tbody tr")
    expect(rows.first).to_be_visible()
    return [row.get_by_role("cell").all_text_contents() for row in rows.all()]


def test_signing_in_and_out_and_losing_the_key_or_the_gateway(tab, bakery):
    page, alert = tab.page, tab.page.get_by_role("alert")
    tab.expect_error("status of 401|ERR_INTERNET_DISCONNECTED")
    for wrong, said in {"lf-wrong": "is not one of this fleet's", "ключ": "cannot be"}.items():
        tab.try_key(wrong)
        expect(alert).to_contain_text(said)
    assert page.evaluate("sessionStorage.length") == 0

    tab.sign_in(bakery.key)
    page.reload()
    tab.button("Sign out").click()
    assert page.evaluate("sessionStorage.length + localStorage.length + document.cookie") == "0"

    key = bakery.tenant.create_key()
    tab.sign_in(key.secret)
    page.context.set_offline(True)
    tab.open("Adapters")
    expect(alert).to_contain_text("The gateway cannot be reached")
    page.context.set_offline(False)
    assert cells(tab, "Adapters")[0][0] == "recipes"
    expect(alert).to_be_hidden()

    bakery.tenant.revoke_key(key.key.id)
    page.get_by_role("link", name="Overview").click()
    expect(alert).to_contain_text("has been revoked")
    expect(page.get_by_role("banner")).not_to_contain_text("bakery")


@pytest.mark.parametrize(
    ("settings", "opens", "said"),
    [
        ({"scopes": ["infer"]}, {"Adapters", "Playground"}, "scope manage or admin"),
        ({"scopes": ["admin"]}, {"Overview", "Requests", "Usage"}, "scope infer"),
        ({"adapter": "recipes"}, {"Adapters", "Playground"}, "only for the adapter recipes"),
    ],
)
def test_a_key_is_told_what_it_may_not_open(tab, bakery, settings, opens, said):
    tab.sign_in(bakery.tenant.create_key(**settings).secret)
    expect(tab.page.get_by_role("heading", level=1)).to_have_text(min(opens, key=VIEWS.index))
    for view in VIEWS:
        tab.open(view)
        assert (said in tab.main.text_content()) == (view not in opens)


def test_a_request_shows_in_each_view_of_its_tenant_and_the_operator_alone(
    tab, fleet, bakery, prankster
):
    page, said = tab.page, []
    prankster.client.model("trap").complete("Hi", **GREEDY)
    theirs = prankster.client.model("trap").complete("Hi", **GREEDY)
    own = bakery.client.model("recipes@2").complete("A private prompt", **GREEDY)
    replica = page.get_by_role("article", name=own.served.replica)
    page.route("**/console/api/**", lambda route: relay(route, said))
    tab.sign_in(bakery.key)

    expect(replica.get_by_role("list", name="Slot")).to_have_text("recipes@2")
    for figure in page.get_by_role("figure").all():
        expect(figure.locator("path.line").first).to_be_attached()
    expect(page.get_by_role("figure").last).to_contain_text(re.compile(r"\d m?smedian"))

    tab.open("Requests")
    row = page.get_by_role("group").filter(has_text=own.request_id)
    row.locator("summary").press("Enter")
    expect(tab.main).to_contain_text("Paused")
    for shown in ("recipes@2", "ok", own.served.replica, "Prefill"):
        expect(row.get_by_text(shown, exact=True).first).to_be_visible()
    # A busy replica may take all the tokens from its engine at once, and so time no decoding.
    has_decoded = own.served.timings.decode_seconds > 0
    expect(row.get_by_text("Decode", exact=True)).to_have_count(int(has_decoded))
    expect(row).to_contain_text(f"{own.usage.prompt_tokens}, {own.usage.output_tokens}")

    tab.open("Usage")
    billed = [each for each in bakery.client.usage() if each.adapter == "recipes"]
    counters = ("requests", "prompt_tokens", "output_tokens")
    totals = [f"{sum(getattr(each, name) for each in billed):,}" for name in counters]
    assert ["recipes", "tiny", *totals] in cells(tab, "Usage by adapter")
    tab.open("Adapters")
    assert [row[:2] for row in cells(tab, "Adapters")] == [["recipes", "version 2"]]

    page.unroute_all(behavior="wait")
    assert own.request_id in "".join(said)
    private = ("prankster", "trap", "support", theirs.request_id, theirs.served.digest[:12])
    assert [word for word in (*private, "private prompt") if word in "".join(said)] == []

    tab.button("Sign out").click()
    tab.sign_in(fleet.key)
    tab.open("Overview")
    page.get_by_label("Find an adapter").fill("PRANK")
    expect(tab.main.locator(".chip:not(.free)")).to_have_text([re.compile("prankster/trap@1")])
    expect(page.get_by_role("article")).to_have_count(2)
    tab.open("Requests")
    expect(tab.main).to_contain_text(theirs.request_id)
    expect(tab.main).to_contain_text(own.request_id)
    tab.open("Usage")
    assert {"bakery", "prankster"} <= {row[0] for row in cells(tab, "Usage by adapter")}


def relay(route, said):
    """Notes all that the gateway says, shown or not."""
    response = route.fetch()
    said.append(response.text())
    route.fulfill(response=response)


def test_rollback_asks_first_and_then_moves_the_traffic(tab, bakery):
    page, model = tab.page, bakery.client.model("recipes@live")
    tab.expect_error("status of 409")
    for version in (1, 2):
        model.promote(version)
    tab.sign_in(bakery.key)
    tab.open("Adapters")
    page.get_by_role("link", name="recipes").click()
    digests = [version.digest[:12] for version in bakery.client.model("recipes").get().versions]
    assert [row[1] for row in cells(tab, "Versions")] == digests[::-1]
    merged, pushed = (row[2] for row in cells(tab, "Versions"))
    assert merged.startswith("recipes@1*-1")
    assert re.fullmatch(r"An uploadby bakery/\w+", pushed)

    tab.button("Roll back recipes@live").click()
    expect(page.get_by_role("dialog")).to_contain_text("will go to version 1")
    page.keyboard.press("Enter")  # on Cancel
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert model.complete("Hi", max_tokens=1).model == "recipes@2"

    tab.button("Roll back recipes@live").click()
    model.split({1: 1, 2: 3})
    tab.button("Roll back").click()
    expect(page.get_by_role("alert")).to_contain_text("has moved meanwhile")
    expect(tab.main).to_contain_text("version 1 (25%), version 2 (75%)")

    model.promote(1)
    model.promote(2)
    page.reload()
    tab.button("Roll back recipes@live").click()
    tab.button("Roll back").click()
    expect(tab.main).to_contain_text("recipes@live now serves version 1.")
    assert model.complete("Hi", max_tokens=1).model == "recipes@1"
    assert bakery.client.model("recipes").complete("Hi", max_tokens=1).model == "recipes@2"


def test_a_second_click_on_a_slow_link_does_not_roll_back_again(tab, bakery):
    page, model = tab.page, bakery.client.model("recipes@slow")
    tab.expect_error("status of 409")
    for weights in {1: 1}, {2: 1}, {2: 9, 1: 1}:  # so that there are two steps back
        model.split(weights)
    tab.sign_in(bakery.key)
    tab.open("Adapters")
    page.get_by_role("link", name="recipes").click()
    on_their_way = []
    page.route("**/api/rollback/*", lambda route: on_their_way.append(route))
    for _ in range(2):
        tab.button("Roll back recipes@slow").click()
        with page.expect_request("**/api/rollback/*"):
            tab.button("Roll back").click()

    on_their_way[0].continue_()
    expect(tab.main).to_contain_text("recipes@slow now serves version 2.")
    with page.expect_response("**/api/rollback/*"):
        on_their_way[1].continue_()
    assert [alias.weights for alias in bakery.client.model("recipes").get().aliases][-1] == {2: 1}
    expect(page.get_by_role("alert")).to_contain_text("has moved meanwhile")
    model.delete()


def test_empty_views_and_then_pages_of_adapters_in_a_narrow_window(tab, fleet, new_tenant):
    async def add(names):
        async with await database.connect(fleet.redis_url) as store:
            for name in names:
                await add_version(store, name, name, tenant="library", base="tiny")

    page, links = tab.page, tab.page.get_by_role("table").get_by_role("link")
    page.set_viewport_size({"width": 380, "height": 700})
    tab.sign_in(new_tenant("library").key)
    empties = ("No replica holds", "No adapters yet", "No requests", "No usage", "Left model")
    for view, said in zip(VIEWS, empties, strict=True):
        tab.open(view)
        expect(tab.main).to_contain_text(said)
        assert page.evaluate("document.documentElement.scrollWidth") == 380

    names = [f"book-{number:03}" for number in range(230)]
    with ThreadPoolExecutor() as thread:
        thread.submit(asyncio.run, add(names)).result()
    tab.open("Adapters")
    expect(links).to_have_text(names[:25])
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    tab.button("Next").click()
    expect(links).to_have_text(names[25:50])

    found = [name for name in names if "9" in name]
    page.get_by_label("Search by name").fill("9")
    expect(links).to_have_text(found[:25])
    tab.button("Next").click()
    expect(links).to_have_text(found[25:])
    expect(tab.button("Next")).to_be_disabled()
    tab.button("Previous").click()
    expect(links).to_have_text(found[:25])


def test_markup_stays_text_wherever_it_comes_from(tab, fleet, prankster):
    def expect_as_text(place):
        expect(place).to_contain_text(MARKUP)
        expect(page.locator("body img, body script")).to_have_count(1)  # the logo

    page = tab.page
    tab.expect_error("status of 40[04]")
    tab.sign_in(prankster.key)
    expect_as_text(page.get_by_role("banner"))  # the key's label
    page.goto(f"{fleet.url}/console#adapters/trap")
    expect_as_text(page.get_by_role("table", name="Versions"))  # a warning
    expect_as_text(page.locator(".labels"))
    expect(tab.main).to_contain_text("the newest 3, those younger than 1 day 12 hours, and")

    tab.open("Playground")
    tab.ask("trap", MARKUP, prompt=MARKUP)
    assert tab.answer("Left") == prankster.client.model("trap").chat(MARKUP, **GREEDY).text
    expect_as_text(page.get_by_label("Left answer"))
    expect_as_text(tab.pane("Right").get_by_role("alert"))  # a model's name
    tab.ask("trap", "", prompt="Refuse")
    expect_as_text(tab.pane("Left").get_by_role("alert"))  # its template's own error

    page.goto(f"{fleet.url}/console#adapters/{MARKUP}")
    expect(page.get_by_role("alert")).to_contain_text("cannot be an adapter's name")
    expect_as_text(page.get_by_role("heading", level=1))

    tab.button("Sign out").click()
    tab.sign_in(fleet.key)
    tab.open("Usage")
    page.get_by_label("Tenant").fill(MARKUP)
    page.keyboard.press("Enter")
    expect_as_text(page.get_by_role("alert"))


def test_the_policy_would_stop_markup_and_calls_elsewhere(tab, fleet):
    tab.expect_error("TrustedHTML")
    with pytest.raises(Error, match="TrustedHTML"):
        tab.page.evaluate("markup => document.body.innerHTML = markup", MARKUP)
    with fleet.http("") as http:
        policy = http.get("/console").headers["content-security-policy"].split("; ")
        assert http.get("/console/routes.py").status_code == 404
    assert {"default-src 'none'", "script-src 'self'", "connect-src 'self'"} < set(policy)
