import pytest

from lorafleet_deployments.hardware import local_hardware_for
from lorafleet_deployments.pinning import tensor_parallel_sizes


@pytest.mark.parametrize(
    ("device", "engine", "expected"),
    [
        ("nvidia0", "vllm", "cuda"),
        ("accel/accel0", "vllm", "hpu"),
        ("nvidiactl", "vllm", "cpu"),
        ("nvidia0", "builtin", "cpu"),
    ],
)
def test_the_engine_flag_finds_this_machines_hardware(tmp_path, device, engine, expected):
    (tmp_path / "accel").mkdir()
    (tmp_path / device).touch()
    assert local_hardware_for(engine, tmp_path) == expected


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sizes"),
    [(9, 3, [1, 3, 9]), (32, 8, [1, 2, 4, 8, 16, 32]), (28, 4, [1, 2, 4, 28])],
)
def test_tensor_parallel_sizes(heads, kv_heads, sizes):
    assert tensor_parallel_sizes(heads, kv_heads) == sizes
