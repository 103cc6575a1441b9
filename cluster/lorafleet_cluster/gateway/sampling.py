"""How a request's answers are drawn: by its own options, and else by its model's defaults."""

import hashlib
import secrets
from dataclasses import replace

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.lookup.directory import Model
from lorafleet_cluster.gateway.request import Json, Options
from lorafleet_deployments.engines.contract import Sampling
from lorafleet_deployments.settings import BaseSource
from lorafleet_store.records import NEUTRAL, SamplingDefaults

NO_DEFAULTS = SamplingDefaults()


def defaults_of(model: Model, source: BaseSource) -> SamplingDefaults:
    """For each setting, the version's goes before the operator's, and that before the base's."""
    defaults = source.sampling.over(model.base.text.sampling or NO_DEFAULTS)
    own = model.own_text and model.own_text.sampling
    return own.over(defaults) if own else defaults


def sampling_of(
    options: Options, defaults: SamplingDefaults, model: Model, schema: str | None
) -> tuple[Sampling, Model]:
    """The model has only the pools that can sample so."""
    asked = {name: value for name in NEUTRAL if (value := getattr(options, name)) is not None}
    sampling = _sampling(options, NEUTRAL | defaults.given() | asked, model, schema)
    reasons = [pool.why_not_sample(sampling) for pool in model.pools]
    if pools := tuple(pool for pool, why in zip(model.pools, reasons, strict=True) if not why):
        return sampling, replace(model, pools=pools)
    reason = str(reasons[0])
    for name in NEUTRAL:
        if name in reason and name not in asked:
            reason += f" The model's defaults set {name}, so send {NEUTRAL[name]:g} for it."
    raise InvalidRequestError(reason)


def for_place(sampling: Sampling, seed: int | None, place: int) -> Sampling:
    """Only a prompt's first answer scores it, since that work cannot come from a prefix cache."""
    prompt_logprobs = None if place else sampling.prompt_logprobs
    return replace(sampling, seed=_seed(seed, place), prompt_logprobs=prompt_logprobs)


def _sampling(options: Options, chosen: Json, model: Model, schema: str | None) -> Sampling:
    # OpenAI's API takes a top_p of 0, which leaves one token. vLLM refuses it.
    top_k, top_p = (chosen["top_k"], chosen["top_p"]) if chosen["top_p"] else (1, 1.0)
    return Sampling(
        temperature=chosen["temperature"],
        top_k=top_k if 0 < top_k < model.vocab_size else None,
        top_p=top_p,
        min_p=chosen["min_p"],
        logprobs=options.logprobs,
        prompt_logprobs=options.logprobs if options.echo else None,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=chosen["repetition_penalty"],
        logit_bias=tuple(options.logit_bias.items()),
        json_schema=schema,
    )


def _seed(seed: int | None, place: int) -> int:
    """A prompt's first answer is the one that it would get alone.

    The others' seeds are hashed: `seed + place` would repeat the answers of the next seed.
    """
    if seed is None:
        return secrets.randbits(63)
    if place == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}/{place}".encode()).digest()[:8], signed=True)
