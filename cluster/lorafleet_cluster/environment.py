"""Environment variables for the processes that a fleet starts."""

# Ray, vLLM and the hub's client all report usage unless they are told not to.
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # Ray reports the opt-out itself
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a stray call starts a cluster with Ray's defaults
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` each worker syncs an environment
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}

# Or on some CPUs bitsandbytes, which PEFT imports, would download code from the hub and run it.
NO_HUB_KERNEL = {"LOCAL_KERNELS": "kernels-community/quantization-bitsandbytes=/dev/null"}

# For each of Ray's log files. By default most reach 3 GiB, and a worker's output has no bound.
LOG_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(16 << 20), "RAY_ROTATION_BACKUP_COUNT": "2"}

# Or `python -c` and `python -m`, which vLLM runs, would import from the working directory.
SAFE_PATH = {"PYTHONSAFEPATH": "1"}
