from lorafleet_deployments.residency.folder import claim_folder


def test_replicas_on_one_disk_get_separate_folders_and_clear_leftovers(tmp_path):
    (tmp_path / "0/left-by-a-killed-replica").mkdir(parents=True)
    with claim_folder(tmp_path) as first, claim_folder(tmp_path) as second:
        assert first != second
        assert list(first.iterdir()) == []
