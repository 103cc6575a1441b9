import pytest

from lorafleet._endpoint import find_endpoint
from lorafleet._http_endpoint import default_url
from lorafleet.errors import InvalidRequestError


def test_the_http_port_is_assumed_only_beside_the_usual_grpc_port():
    assert default_url(find_endpoint("fleet:50051", "key", True)) == "https://fleet:8080/v1"
    with pytest.raises(InvalidRequestError, match="Give --url, as in http://fleet:PORT/v1"):
        default_url(find_endpoint("fleet:50052", "key", False))
