"""generation_config.json, a base's or an adapter's: stop tokens, and how to sample by default."""

from typing import Any

from pydantic import ValidationError

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.text.tokenizer import Json
from lorafleet_store.names import quoted
from lorafleet_store.records import NEUTRAL_SAMPLING, Base, SamplingDefaults

FILE_NAME = "generation_config.json"
MAX_STOP_IDS = 256
KEYS = {name: name for name in SamplingDefaults.model_fields} | {"max_tokens": "max_new_tokens"}
# Other settings that change an answer, and the value at which each changes nothing.
NOT_APPLIED: dict[str, object] = {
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
    stops = config.get("eos_token_id")
    ids = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if len(ids) > MAX_STOP_IDS or not all(type(i) is int and i >= 0 for i in ids):
        raise AdapterRefusedError(
            f"eos_token_id is {quoted(stops)} in {FILE_NAME}. Set it to a token id, or to a list of "
            f"up to {MAX_STOP_IDS}."
        )
    return set(ids)


def to_sampling_defaults(config: Json) -> tuple[SamplingDefaults, list[str]]:
    """Its usable settings, and what is wrong with each of the rest."""
    given = {name: config.get(key) for name, key in KEYS.items()}
    if config.get("do_sample") in (False, "false", "False"):
        given["temperature"] = 0
    try:
        return SamplingDefaults(**given), []
    except ValidationError as error:
        causes = {str(each["loc"][0]): each["msg"] for each in error.errors()}
    faults = [
        f"{KEYS[n]} is {quoted(given[n])} in {FILE_NAME} ({why})" for n, why in causes.items()
    ]
    return SamplingDefaults(**given | dict.fromkeys(causes)), faults


def not_applied(config: Json) -> list[str]:
    """A warning, if it needs one."""
    keys = [key for key, neutral in NOT_APPLIED.items() if config.get(key) not in (None, neutral)]
    stop = " Send stop_strings as each request's `stop`." if "stop_strings" in keys else ""
    return (
        [f"{FILE_NAME} sets {', '.join(keys)}, which the fleet does not apply.{stop}"]
        if keys
        else []
    )


def in_place_of(under: SamplingDefaults, own: SamplingDefaults, base: Base) -> SamplingDefaults:
    """What must go over `under` for a file's settings to replace it. Nothing, for a copy of it."""
    neutral: dict[str, Any] = NEUTRAL_SAMPLING | {"max_tokens": base.context_length}
    if _spelt_out(own, neutral) == _spelt_out(under, neutral):
        return SamplingDefaults()
    return own.over(SamplingDefaults(**{name: neutral[name] for name in under.given()}))


def from_sampling_defaults(defaults: SamplingDefaults) -> Json:
    """Those with which transformers samples as the fleet does."""
    given = defaults.given()
    if given.get("temperature") == 0:
        del given["temperature"]
        mode: Json = {"do_sample": False}
    elif given.keys() - {"max_tokens", "repetition_penalty"}:
        mode = {"do_sample": True, "top_k": max(given.pop("top_k", 0), 0)}  # its own default is 50
    else:
        mode = {}
    return mode | {KEYS[name]: value for name, value in given.items()}


def _spelt_out(defaults: SamplingDefaults, neutral: Json) -> Json:
    values = neutral | defaults.given()
    return values | {"top_k": max(values["top_k"], 0)}
