from lorafleet.v1.adapters_pb2 import RollBackAliasRequest, SetRetentionRequest


def test_a_rollback_from_a_version_or_a_split(scripted, run):
    assert run("rollback", "a", "--from", "3")[0] == 0
    assert run("rollback", "a", "--from", "2=90", "--from", "3=10")[0] == 0
    assert "VERSION=WEIGHT" in run("rollback", "a", "--from", "2", "--from", "3")[2]
    assert scripted.requests == [
        RollBackAliasRequest(alias="a", expected={"weights": weights})
        for weights in ({3: 1}, {2: 90, 3: 10})
    ]


def test_a_rule_is_only_dropped_when_that_is_said(scripted, run):
    for wrong in [], ["--keep-all", "--keep-last", 2]:
        assert "--keep-all alone" in run("retain", "a", *wrong)[2]
    assert run("retain", "a", "--keep-every", 10, "--keep-for", "2m")[0] == 0
    assert run("retain", "a", "--keep-all")[1] == "a keeps every version.\n"
    assert scripted.requests == [
        SetRetentionRequest(name="a", keep_every=10, keep_for={"seconds": 120}),
        SetRetentionRequest(name="a"),
    ]


def test_a_push_takes_labels_and_leaves_the_rule_unless_told(scripted, run):
    assert "KEY=VALUE" in run("push", "a", "hf://a/b", "--label", "step")[2]
    assert "twice" in run("push", "a", "hf://a/b", "--label", "a=1", "--label", "a=2")[2]
    run("push", "a", "hf://a/b", "--label", "flags=--lr=1", "--label", "empty=")
    run("push", "a", "hf://a/b", "--keep-last", 4)
    labelled, kept = scripted.requests
    assert labelled.labels == {"flags": "--lr=1", "empty": ""}
    assert (labelled.HasField("retention"), kept.retention.keep_last) == (False, 4)
