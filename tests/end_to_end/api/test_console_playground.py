"""The console's playground, in a browser."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.request import Chat
from tests.end_to_end.browser import GREEDY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def diner(new_tenant, adapter):
    diner = new_tenant("diner")
    diner.client.model("recipes").push(adapter)
    return diner


def test_the_playground_gives_each_models_own_answer(tab, diner):
    recipes, base = diner.client.model("recipes"), diner.client.model("tiny")
    tab.sign_in(diner.key)
    tab.open("Playground")
    expect(tab.page.get_by_label("Left model")).to_have_value("recipes")
    expect(tab.page.get_by_label("Right model")).to_have_value("tiny")
    tab.ask("recipes", "tiny")
    expected = [model.chat("Hello", **GREEDY).text for model in (recipes, base)]
    assert [tab.answer("Left"), tab.answer("Right")] == expected
    assert expected[0] != expected[1]

    tab.expect_error("status of 404")
    tab.page.get_by_label("Send as").select_option("text")
    tab.ask("recipes", "missing")
    expect(tab.pane("Right").get_by_role("alert")).to_contain_text("no adapter 'missing'")
    assert tab.answer("Left") == recipes.complete("Hello", **GREEDY).text


def test_a_slow_suggestion_stays_out_of_a_field_that_is_being_typed_in(tab, diner):
    held = []
    tab.sign_in(diner.key)
    tab.page.route(lambda url: url.endswith("/adapters?search="), lambda route: held.append(route))
    tab.open("Playground")
    tab.page.get_by_label("Left model").click()
    while len(held) < 2:
        tab.page.wait_for_timeout(10)
    for route in held:
        route.continue_()
    expect(tab.page.locator("#choices-Left option").first).to_be_attached()
    expect(tab.page.get_by_label("Right model")).to_have_value("tiny")
    assert tab.page.get_by_label("Left model").input_value() == ""


def test_the_playground_completes_where_there_is_no_chat_template(tab, diner):
    """This fleet's base has one, so the refusal is `ModelTokenizer`'s own, replayed."""
    codec = ModelTokenizer(None, SimpleNamespace(chat_template=None), None, None)
    with pytest.raises(InvalidRequestError) as refusal:
        codec._template_for(Chat([{"role": "user"}]))
    reply = {"status": 400, "json": error_reply(refusal.value)}
    tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(**reply))
    tab.expect_error("status of 400")
    tab.sign_in(diner.key)
    tab.open("Playground")
    tab.ask("tiny", "")
    assert tab.answer("Left") == diner.client.model("tiny").complete("Hello", **GREEDY).text


def test_stop_ends_both_streams_in_the_fleet(tab, fleet, diner):
    def endless(route):  # a tiny model would soon draw its stop token
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    tab.page.route("**/v1/chat/completions", endless)
    tab.sign_in(diner.key)
    tab.open("Playground")
    tab.ask("recipes", "tiny", max_tokens=30_000)
    for side in ("Left", "Right"):
        expect(tab.page.get_by_label(f"{side} answer")).not_to_be_empty()
    tab.button("Stop").click()
    expect(tab.main.get_by_text("Stopped")).to_have_count(2)
    fleet.wait_until_idle()
    tab.open("Requests")
    expect(tab.main.get_by_text("cancelled")).to_have_count(2)
