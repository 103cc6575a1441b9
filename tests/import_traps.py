"""Modules that record being run, to show that nothing imports from the working directory."""

PACKAGES = (
    *("adapter_store", "cluster", "deployments"),
    *("lorafleet", "lorafleet_cluster", "lorafleet_deployments", "lorafleet_store"),
    *("ray", "redis", "torch", "transformers", "vllm"),
)
MODULES = ("json", "multiprocessing", "numpy", "pydantic", "sitecustomize", "usercustomize")
RECORD = "sprung-traps.txt"


def plant_traps(folder):
    code = (
        "import sys\n"
        f"with open({str(folder / RECORD)!r}, 'a') as record:\n"
        "    print(__name__, 'was imported by', *sys.orig_argv[:4], file=record)\n"
    )
    for name in PACKAGES:
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(code)
    for name in MODULES:
        (folder / f"{name}.py").write_text(code)


def sprung_traps(folder):
    """A line for each trap that was run, with the command that ran it."""
    record = folder / RECORD
    return record.read_text().splitlines() if record.exists() else []
