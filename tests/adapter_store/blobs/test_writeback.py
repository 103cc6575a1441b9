import threading

from lorafleet_store.blobs import writeback


def test_files_are_written_back_from_when_they_appear_until_the_block_ends(tmp_path, monkeypatch):
    def noting(path):
        tried.set()
        start_writeback(path)
        threads.append(threading.current_thread())
        started.set()

    file, threads, tried, started = tmp_path / "file", [], threading.Event(), threading.Event()
    start_writeback = writeback.start_writeback
    monkeypatch.setattr(writeback, "start_writeback", noting)
    with writeback.writing_back(lambda: [file]):
        assert tried.wait(60)
        file.write_bytes(b"late")
        assert started.wait(60)
    threads[0].join(60)
    assert not threads[0].is_alive()
    assert file.read_bytes() == b"late"
