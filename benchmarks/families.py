"""Tries every causal model type in the installed transformers on the built-in engine.

Each has its default configuration. One that passes the start-up check is checked again, with other
weights and a far longer prompt. It exits with 1 if any fails then, and so would be served wrongly.
"""

import argparse
import sys
import textwrap
import time
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels
from lorafleet_deployments.engines.builtin.model_check import (
    UncheckableError,
    check_model,
    find_fault,
)

SERVED, REFUSED, UNBUILT, WRONG = "Served", "Refused", "Could not be built", "Served wrongly"
LONG_PROMPT = 300


def try_model_type(model_type: str, kernels: CpuKernels) -> tuple[str, str]:
    """Return the outcome, and its cause or the seconds that the check took."""
    try:
        config = transformers.AutoConfig.for_model(model_type)
    except Exception as error:  # some have no defaults
        return UNBUILT, str(error).partition("\n")[0]
    try:
        support.check_architecture(config, LONG_PROMPT)
        start = time.process_time()
        check_model(config, kernels)
        seconds = time.process_time() - start
    except ConfigurationError as error:
        return UNBUILT if isinstance(error, UncheckableError) else REFUSED, str(error)
    # As in the check, a near tie between two experts is no fault.
    faults = (find_fault(config, kernels, seed, LONG_PROMPT) for seed in (2, 3))
    return (WRONG, "at a longer prompt") if all(faults) else (SERVED, f"{seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # as the engine does
    kernels, outcomes = CpuKernels(threads=1), defaultdict(list)
    for model_type in parser.parse_args().model_types:
        outcome, detail = try_model_type(model_type, kernels)
        outcomes[outcome].append(model_type)
        print(f"{model_type}: {outcome}: {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, names in outcomes.items():
        print(f"\n{outcome} ({len(names)}):\n{textwrap.fill(', '.join(names), 100)}")
    sys.exit(WRONG in outcomes)


if __name__ == "__main__":
    main()
