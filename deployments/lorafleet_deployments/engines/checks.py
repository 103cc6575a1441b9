"""Validation of an engine's inputs: requests, and adapters' tensors.

Callers validate both too. Engines do it again because one bad request could stop every other, and
because kernels trust the shapes that they are given.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from lorafleet.errors import AdapterRefusedError, InvalidRequestError
from lorafleet_deployments.protocol import EngineRequest, SamplingParams
from lorafleet_store.records import VOCABULARY_KINDS, Module
from lorafleet_store.tensors.canonical import CanonicalAdapter
from lorafleet_store.tensors.module_update import ModuleUpdate

MAX_BIASES = 1024  # one more crashes vLLM
MAX_WITHHELD_STOPS = 128  # the same, for the stop tokens that min_tokens rules out

Shapes = dict[str, tuple[int, ...]]  # of a module's tensors, by part


def check_request(request: EngineRequest, vocab_size: int, context_length: int) -> None:
    """Reject a request whose tokens, length or sampling options are out of range."""
    tokens = request.prompt + request.generated
    if not request.prompt or not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise InvalidRequestError("A prompt must be one or more ids from the vocabulary.")
    if not len(tokens) < len(request.prompt) + request.max_tokens <= context_length:
        raise InvalidRequestError("max_tokens must leave a token to make, and fit the context.")
    _check_sampling(request.sampling, vocab_size)
    stops = request.stop_token_ids
    can_go_on = request.sampling.calls is not None  # as the text around calls is free
    are_stops_sound = 0 <= min(stops) <= max(stops) < vocab_size if stops else can_go_on
    if request.sampling.is_constrained and not are_stops_sound:
        raise InvalidRequestError(
            "An answer to a JSON schema or a grammar ends with a stop token from the vocabulary. "
            "Turn ignore_eos off, or drop the schema."
        )
    if request.sampling.min_tokens and len(stops) >= MAX_WITHHELD_STOPS:
        raise InvalidRequestError(f"min_tokens needs fewer than {MAX_WITHHELD_STOPS} stop tokens.")


def _check_sampling(sampling: SamplingParams, vocab_size: int) -> None:
    """Reject values that could harm an engine. Other options need only the gateway's checks."""
    if not (-2 <= sampling.presence_penalty <= 2 and -2 <= sampling.frequency_penalty <= 2):
        raise InvalidRequestError("presence_penalty and frequency_penalty must be from -2 to 2.")
    if not 1e-6 <= sampling.repetition_penalty <= 1e6:  # so that logits stay finite
        raise InvalidRequestError("repetition_penalty must be from 0.000001 to 1,000,000.")
    if not 0 <= sampling.min_p <= 1:
        raise InvalidRequestError("min_p must be from 0 to 1.")
    if not all(0 <= i < vocab_size for i, _ in sampling.tag_tokens):
        raise InvalidRequestError("The tags around reasoning must be in the vocabulary.")
    if len(sampling.logit_bias) > MAX_BIASES:
        raise InvalidRequestError(f"logit_bias must have {MAX_BIASES} entries or fewer.")
    if not all(0 <= i < vocab_size and -100 <= bias <= 100 for i, bias in sampling.logit_bias):
        raise InvalidRequestError(
            "logit_bias must give ids from the vocabulary biases from -100 to 100."
        )


def checked_updates(
    adapter: CanonicalAdapter, modules: Mapping[str, Module]
) -> Iterator[tuple[str, ModuleUpdate]]:
    """Yield an adapter's updates one at a time, and reject the first that does not fit the base."""
    num_added = _count_added_tokens(adapter, modules)
    for path, shapes in adapter.shapes.items():
        if path not in modules:
            raise AdapterRefusedError(f"{path} is not one of the modules that this engine adapts.")
        _check_shapes(path, shapes, modules[path], num_added)
        update = adapter[path]
        for part in shapes.keys() - {"row_ids"}:
            if getattr(update, part).dtype != np.float32:
                raise AdapterRefusedError(f"The {part} of {path} is not float32.")
        yield path, update


def _count_added_tokens(adapter: CanonicalAdapter, modules: Mapping[str, Module]) -> int:
    """Return how many tokens the adapter adds. The embedding and the head must agree."""
    counts = {
        _count_added_rows(adapter, path, module.shape[0])
        for path, module in modules.items()
        if module.kind in VOCABULARY_KINDS
    }
    if len(counts) > 1:
        raise AdapterRefusedError("Added tokens need rows in both the embedding and the head.")
    return max(counts, default=0)


def _count_added_rows(adapter: CanonicalAdapter, path: str, vocab_size: int) -> int:
    if "row_ids" not in adapter.shapes.get(path, {}):
        return 0
    ids = adapter.read(path, "row_ids")
    if ids.dtype != np.int64 or ids.ndim != 1 or not len(ids) or (ids < 0).any():
        raise AdapterRefusedError(f"The row_ids of {path} are not a list of token ids.")
    num_added = int((ids >= vocab_size).sum())
    if (np.diff(ids) <= 0).any() or ids[-1] >= vocab_size + num_added:
        raise AdapterRefusedError(
            f"The row_ids of {path} must rise, and leave no gap after the base's vocabulary."
        )
    return num_added


def _check_shapes(path: str, shapes: Shapes, module: Module, num_added: int) -> None:
    if ("a" in shapes) != ("b" in shapes):
        raise AdapterRefusedError(f"{path} has only one of its two factors.")
    if ("rows" in shapes) != ("row_ids" in shapes):
        raise AdapterRefusedError(f"{path} has only one of its rows and its row_ids.")
    expected = _expected_shapes(shapes, module, num_added)
    for part, shape in shapes.items():
        if part not in expected:
            raise AdapterRefusedError(f"{path} is of the kind {module.kind}, which has no {part}.")
        if shape != expected[part] or 0 in shape:
            raise AdapterRefusedError(
                f"The tensors of {path} do not fit {module.shape}: its {part} is {shape}."
            )


def _expected_shapes(found: Shapes, module: Module, num_added: int) -> Shapes:
    """Return the shape of each part that the module may have, given its rank and number of rows."""
    expected: Shapes = {"replacement": module.shape}
    if module.kind == "norm":
        return expected | {"bias_delta": module.shape}

    *experts, outputs, inputs = module.shape
    if module.kind in VOCABULARY_KINDS:
        count = found.get("row_ids", ())
        expected |= {"row_ids": count, "rows": (*count, inputs)}
        outputs += num_added
    if module.kind == "embedding":
        outputs, inputs = inputs, outputs
    else:
        expected["bias_delta"] = (*experts, outputs)
    rank = found.get("b", ())[-1:]
    return expected | {
        "a": (*experts, *rank, inputs),
        "b": (*experts, outputs, *(rank or (0,))),
        "gain": (*experts, outputs),
    }
