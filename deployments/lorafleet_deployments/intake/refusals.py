"""The errors and remedies that the readers share when they refuse an adapter."""

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_store.names import quoted

SAVE_WITH_PEFT = "Push the folder that PEFT's save_pretrained() writes."
PUSH_TO_ITS_BASE = "Push the adapter to the base it was trained on."
SAME_CONFIG = "Push the config that was saved with these weights."
RETRAIN_OR_MERGE = (
    "Train without it, or merge the adapter into its base and have that model served as a base."
)


def unsupported(feature: str, evidence: str, remedy: str = RETRAIN_OR_MERGE) -> AdapterRefusedError:
    """Returns the error for a feature that cannot be served. `evidence` says what shows it."""
    return AdapterRefusedError(
        f"This adapter uses {feature} ({evidence}), which cannot be served exactly. {remedy}"
    )


def damaged(file_name: str, detail: str) -> AdapterRefusedError:
    """Returns the error for a file that cannot be parsed."""
    return AdapterRefusedError(
        f"{quoted(file_name)} is truncated or damaged ({quoted(detail)}). Save or copy it again."
    )


def not_floats(key: str, dtype: str) -> AdapterRefusedError:
    """Returns the error for a tensor that is not of a floating-point type."""
    return AdapterRefusedError(
        f"The tensor {quoted(key)} has the type {dtype}. Save the adapter in float32, float16 or "
        "bfloat16."
    )


def has_shape(tensor: LazyTensor) -> str:
    """Returns the opening of a message about a tensor's shape."""
    return f"The tensor {quoted(tensor.key)} has the shape {quoted(list(tensor.shape))}"
