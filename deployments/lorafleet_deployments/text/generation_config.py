"""Reads and writes the stop tokens and sampling defaults in a generation_config.json."""

from typing import Any

from pydantic import ValidationError

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.text.tokenizer import Json
from lorafleet_store.names import quoted
from lorafleet_store.records import NEUTRAL_SAMPLING, Base, SamplingDefaults

FILE_NAME = "generation_config.json"
MAX_STOP_IDS = 256
# The file's key for each field of SamplingDefaults.
CONFIG_KEYS = {name: name for name in SamplingDefaults.model_fields}
CONFIG_KEYS["max_tokens"] = "max_new_tokens"
# Other settings that change an answer, and the value at which each changes nothing.
UNAPPLIED_KEYS: dict[str, object] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": [],
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "exponential_decay_length_penalty": None,
}


def stop_ids(config: Json) -> set[int]:
    """Returns an adapter's `eos_token_id` as a set, or refuses the adapter."""
    stops = config.get("eos_token_id")
    ids = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if len(ids) > MAX_STOP_IDS or not all(type(i) is int and i >= 0 for i in ids):
        raise AdapterRefusedError(
            f"eos_token_id is {quoted(stops)} in {FILE_NAME}. Set it to a token id, or to a list "
            f"of up to {MAX_STOP_IDS}."
        )
    return set(ids)


def to_sampling_defaults(config: Json) -> tuple[SamplingDefaults, list[str]]:
    """Returns the file's valid sampling settings, and an error message for each of the rest."""
    given = {name: config.get(key) for name, key in CONFIG_KEYS.items()}
    if config.get("do_sample") in (False, "false", "False"):
        given["temperature"] = 0
    try:
        return SamplingDefaults(**given), []
    except ValidationError as error:
        causes = {str(each["loc"][0]): each["msg"] for each in error.errors()}
    errors = [
        f"{CONFIG_KEYS[n]} is {quoted(given[n])} in {FILE_NAME} ({why})"
        for n, why in causes.items()
    ]
    return SamplingDefaults(**given | dict.fromkeys(causes)), errors


def unapplied_warnings(config: Json) -> list[str]:
    """Returns a warning about the settings that the fleet ignores, if the file has any."""
    keys = [
        key for key, neutral in UNAPPLIED_KEYS.items() if config.get(key) not in (None, neutral)
    ]
    stop = " Send stop_strings as each request's `stop`." if "stop_strings" in keys else ""
    return (
        [f"{FILE_NAME} sets {', '.join(keys)}, which the fleet does not apply.{stop}"]
        if keys
        else []
    )


def replacing(inherited: SamplingDefaults, own: SamplingDefaults, base: Base) -> SamplingDefaults:
    """Returns the defaults that, laid over `inherited`, leave only `own` in effect.

    A file replaces the base's as a whole. If it is a copy of `inherited`, the result is empty.
    """
    neutral: dict[str, Any] = NEUTRAL_SAMPLING | {"max_tokens": base.context_length}
    if _with_neutral_values(own, neutral) == _with_neutral_values(inherited, neutral):
        return SamplingDefaults()
    return own.over(SamplingDefaults(**{name: neutral[name] for name in inherited.given()}))


def from_sampling_defaults(defaults: SamplingDefaults) -> Json:
    """Returns the settings with which transformers samples as the fleet does."""
    given = defaults.given()
    if given.get("temperature") == 0:
        del given["temperature"]
        mode: Json = {"do_sample": False}
    elif given.keys() - {"max_tokens", "repetition_penalty"}:
        mode = {"do_sample": True, "top_k": max(given.pop("top_k", 0), 0)}  # its own default is 50
    else:
        mode = {}
    return mode | {CONFIG_KEYS[name]: value for name, value in given.items()}


def _with_neutral_values(defaults: SamplingDefaults, neutral: Json) -> Json:
    values = neutral | defaults.given()
    return values | {"top_k": max(values["top_k"], 0)}
