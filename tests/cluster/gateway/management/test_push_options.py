import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet.v1.adapters_pb2 import PushHeader
from lorafleet_cluster.gateway.api.grpc.convert import request_fields
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_store.records import Defaults


def options_of(header):
    return PushRequest(**request_fields(header)).options()


def test_zero_and_empty_are_not_unset():
    assert options_of(PushHeader()).defaults == Defaults()
    sent = {"temperature": 0, "system_prompt": "", "chat_template_kwargs": '{"a": null}'}
    assert options_of(PushHeader(defaults=sent)).defaults == Defaults(
        sampling={"temperature": 0}, system_prompt="", template_variables={"a": None}
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", float("nan")),
        ("top_p", 2),
        ("max_tokens", 0),
        ("chat_template_kwargs", "[]"),
        ("chat_template_kwargs", '{"a": NaN}'),
        ("chat_template_kwargs", '{"messages": []}'),
        pytest.param("system_prompt", "x" * 70_000, id="long"),
    ],
)
def test_a_wrong_default_is_named(field, value):
    with pytest.raises(InvalidRequestError) as refused:
        options_of(PushHeader(defaults={field: value}))
    assert refused.value.param == field


def test_only_known_things_can_be_accepted():
    with pytest.raises(InvalidRequestError, match="other-base"):
        options_of(PushHeader(accept=["anything"]))
