from lorafleet_store.file_lock import try_lock


def test_a_lock_has_one_holder_until_its_file_is_closed(tmp_path):
    path = tmp_path / "lock"
    with path.open("w") as second:
        with path.open("w") as first:
            assert try_lock(first)
            assert not try_lock(second)
        assert try_lock(second)
