"""Reads and validates the settings that give an adapter's scale, for all the readers."""

from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, FiniteFloat, ValidationError
from pydantic_core import ErrorDetails

from lorafleet.adapter_files import ADAPTER_CONFIG
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.intake.refusals import SAME_CONFIG
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_store.names import quoted
from lorafleet_store.records import Record

ConfigT = TypeVar("ConfigT", bound=Record)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # which pydantic would take for 0 or 1
        raise ValueError("It should be a number")
    return value


def _not_zero(value: float) -> float:
    if not value:  # verl's merger writes a lora_alpha of 0, whatever it trained with
        raise ValueError("That switches the adapter off. Set it to its value in training")
    return value


Number = Annotated[FiniteFloat, BeforeValidator(_not_boolean)]
Scale = Annotated[Number, AfterValidator(_not_zero)]


def read_adapter_config(
    schema: type[ConfigT], upload: UploadedFiles, weights: PurePosixPath, remedy: str
) -> ConfigT:
    """Returns the adapter_config.json that lies beside the weights."""
    file = weights.with_name(ADAPTER_CONFIG)
    if file not in upload.files:
        raise AdapterRefusedError(
            f"{quoted(str(weights))} does not hold its scale, and there is no {ADAPTER_CONFIG}. "
            f"{remedy}"
        )
    return validate_config(schema, upload.read_json(file), file, remedy)


def validate_config(
    schema: type[ConfigT], values: dict[str, Any], file: PurePosixPath, remedy: str
) -> ConfigT:
    """Returns `values` as a `schema`, or refuses the first that is wrong by its key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        wrong = f"holds {quoted(problem['input'])}. {error_message(problem)}"
        raise AdapterRefusedError(
            f"In {quoted(str(file))}, {quoted(key)} "
            f"{'is missing' if problem['type'] == 'missing' else wrong}. {remedy}"
        ) from error


def error_message(problem: ErrorDetails) -> str:
    """Returns pydantic's message without the prefix that it gives to ours."""
    return problem["msg"].removeprefix("Value error, ")


def require_rank(a: LazyTensor, rank: int | None) -> None:
    """Refuses a config whose rank is not the tensors', since it must be another run's."""
    if rank and len(a.shape) > 1 and a.shape[-2] != rank:
        raise AdapterRefusedError(
            f"The tensor {quoted(a.key)} has rank {a.shape[-2]}, but {ADAPTER_CONFIG} gives "
            f"{quoted(rank)}, so its scale is in doubt. {SAME_CONFIG}"
        )
