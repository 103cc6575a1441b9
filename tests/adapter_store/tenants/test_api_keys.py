import pytest

from lorafleet.errors import PermissionDeniedError
from lorafleet_store.tenants.api_keys import Grant

UNLIMITED = Grant(tenant="t", scopes={"infer"})
LIMITED = Grant(tenant="t", scopes={"infer"}, adapter="own")


@pytest.mark.parametrize(
    ("model", "mix"), [("own", []), ("own@2", []), ("own", [("own", 1)]), ("", [("own@2", 1)])]
)
def test_a_key_for_one_adapter_gets_it_whole(model, mix):
    LIMITED.check_generation(model, mix)


@pytest.mark.parametrize(
    ("model", "mix"),
    [
        ("base", []),
        ("base", [("own", 1)]),
        ("own", [("other", 1)]),
        ("own", [("own", 0)]),
        ("", [("own", 1e-9)]),
        ("own", [("own", 1), ("own", -1)]),
        ("own@1", [("own@2", 1)]),
    ],
)
def test_a_key_for_one_adapter_gets_no_mix_and_no_base(model, mix):
    UNLIMITED.check_generation(model, mix)
    with pytest.raises(PermissionDeniedError, match="only for the adapter own"):
        LIMITED.check_generation(model, mix)
