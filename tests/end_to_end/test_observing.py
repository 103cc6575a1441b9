"""Metrics, traces and logs, as a real fleet gives them."""

import json
import math
import re
import secrets

import grpc
import pytest
import yaml

from lorafleet.v1 import inference_pb2 as pb
from lorafleet.v1.inference_pb2_grpc import InferenceServiceStub
from tests.collector import attributes
from tests.fleet import wait_until
from tests.scraping import FILES, Scrape, needs_prometheus, promtool, running_prometheus

pytestmark = pytest.mark.slow

PROMPT = "My password is swordfish"
BODY = {"model": "support", "prompt": PROMPT, "max_tokens": 20, "ignore_eos": True}
VARIABLES = {"$namespace": "models", "$fleet": "main", "$__rate_interval": "1m"}


def dashboards_queries():
    text = (FILES / "dashboard.json").read_text()
    for variable, value in VARIABLES.items():
        text = text.replace(variable, value)
    return [t["expr"] for panel in json.loads(text)["panels"] for t in panel.get("targets", [])]


def alerts_queries():
    (group,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    return [rule["expr"] for rule in group["rules"]]


def log_lines(fleet):
    whole_lines = (fleet.folder / "log.jsonl").read_text().split("\n")[:-1]
    return list(map(json.loads, whole_lines))


@needs_prometheus
def test_prometheus_has_an_answer_to_all_that_the_dashboard_and_alerts_ask(fleet, http, tmp_path):
    labels = {"namespace": "models", "fleet": "main"}
    target = {"targets": [f"127.0.0.1:{fleet.metrics_port}"], "labels": labels}

    def has_seen_a_batch():
        http.post("/v1/completions", json=BODY).raise_for_status()
        names = ["requests_total", "adapter_hits_total", "replica_busy_seconds_total"]
        return all(any(query(f"rate(lorafleet_{name}[1m])")) for name in names)

    with running_prometheus(tmp_path, {"job_name": "j", "static_configs": [target]}) as query:
        wait_until(has_seen_a_batch)
        selectors = re.findall(r"lorafleet_\w+(?:\{.*?\})?", " ".join(alerts_queries()))
        for expression in dashboards_queries() + selectors:
            wait_until(lambda asked=expression: any(map(math.isfinite, query(asked))), 10)


@needs_prometheus
def test_the_names_follow_prometheuss_conventions(http):
    promtool("check", "metrics", input=http.get("/metrics").text)


def test_a_batch_shows_in_the_replicas_figures(fleet, http):
    def risen(name):
        return Scrape(http.get("/metrics").text).total(name) - before.total(name)

    fleet.wait_until_idle()
    before = Scrape(http.get("/metrics").text)
    http.post("/v1/completions", json=BODY | {"n": 8, "max_tokens": 200}).raise_for_status()
    wait_until(lambda: risen("replica_request_seconds_total") > risen("replica_busy_seconds_total"))
    assert risen("replica_adapter_seconds_total") > 0
    assert risen("adapter_hits_total") == 8
    assert before.total("replicas", state="serving") == 2
    assert before.total("replica_slots") == 8


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_trace_runs_from_the_caller_to_the_replicas_stages(fleet, http, collector, protocol):
    trace_id, callers_span = secrets.token_hex(16), secrets.token_hex(8)
    headers = {"traceparent": f"00-{trace_id}-{callers_span}-01", "tracestate": "a=swordfish"}
    headers["x-request-id"] = "order-17"
    if protocol == "http":
        response = http.post("/v1/completions", json=BODY, headers=headers)
        request_id = response.json()["id"].removeprefix("cmpl-")
    else:
        ask = pb.GenerateRequest(
            model="support", prompts=[{"text": PROMPT}], options={"max_tokens": 5}
        )
        metadata = [*headers.items(), ("authorization", f"Bearer {fleet.key}")]
        with grpc.insecure_channel(fleet.address) as channel:
            reply = InferenceServiceStub(channel).Generate(ask, metadata=metadata)
        request_id = reply.generations[0].request_id

    wait_until(lambda: {"request", "answer"} <= {s.name for _, s in collector.spans(trace_id)})
    spans = {span.name: (service, span) for service, span in collector.spans(trace_id)}
    (gateway, request), (replica, answer) = spans.pop("request"), spans.pop("answer")
    assert (gateway, replica) == ("lorafleet-gateway", "lorafleet-replica")
    assert (request.parent_span_id.hex(), answer.parent_span_id) == (callers_span, request.span_id)
    assert {"fetch", "load", "queued", "prefill", "decode"} <= spans.keys()
    assert {span.parent_span_id for _, span in spans.values()} == {answer.span_id}
    assert attributes(request)["lorafleet.request_id"] == request_id
    assert attributes(request)["lorafleet.client_request_id"] == "order-17"

    (line,) = [each for each in log_lines(fleet) if each.get("request_id") == request_id]
    assert (line["trace_id"], line["tenant"], line["outcome"]) == (trace_id, "default", "ok")
    assert line["client_request_id"] == "order-17"
    assert (line["component"], line["model"]) == ("gateway", "support@1")


def test_no_span_or_line_holds_a_prompt_or_a_key(fleet, http, collector):
    trace_id = secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace_id}-{'1' * 16}-01", "tracestate": "a=swordfish"}
    mistakes = [{}, {"model": PROMPT}, {"seed": PROMPT}, {PROMPT: 1}, {"user": PROMPT}]
    for mistake in mistakes:
        http.post("/v1/completions", json=BODY | mistake, headers=headers)
    http.post("/v1/completions", json=BODY, headers=headers | {"authorization": "Bearer swordfish"})

    def has_all():
        names = [span.name for _, span in collector.spans(trace_id)]
        return names.count("request") == len(mistakes) + 1 and "answer" in names

    wait_until(has_all)
    outcomes = {line["outcome"] for line in log_lines(fleet) if line.get("trace_id") == trace_id}
    assert {"ok", "invalid_request", "invalid_api_key"} <= outcomes
    told = b"".join(collector.exports) + (fleet.folder / "log.jsonl").read_bytes()
    assert b"swordfish" not in told
    assert fleet.key.encode() not in told
