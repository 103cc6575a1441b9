"""How a request's answers are drawn: by its own options, and else by its model's defaults."""

import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from lorafleet.errors import ContextLengthError, InvalidRequestError
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.inference.detokenizer import Decoder
from lorafleet_cluster.gateway.inference.postprocess import Echo, OutputProcessor
from lorafleet_cluster.gateway.inference.reasoning import (
    empty_thought,
    is_switched_off,
    reasoning_after,
    switched_on,
    switches_for,
    with_its_tokens,
)
from lorafleet_cluster.gateway.inference.structured_output import (
    OutputFormat,
    SchemaValidator,
    choose_output_format,
)
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.request import MAX_ANSWERS, Chat, Json, Options, Order, Prompt
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.protocol import EngineRequest, ReasoningTags, SamplingParams
from lorafleet_store.records import NEUTRAL_SAMPLING, SamplingDefaults, TextFormat

NO_DEFAULTS = SamplingDefaults()


def defaults_of(model: ResolvedModel, source: BaseSource) -> SamplingDefaults:
    """For each setting, the version's goes before the operator's, and that before the base's."""
    defaults = source.sampling.over(model.base.text.sampling or NO_DEFAULTS)
    own = model.own_text and model.own_text.sampling
    return own.over(defaults) if own else defaults


def sampling_of(
    options: Options, defaults: SamplingDefaults, model: ResolvedModel, schema: str | None
) -> tuple[SamplingParams, ResolvedModel]:
    """The model has only the pools that can sample so."""
    asked = {
        name: value for name in NEUTRAL_SAMPLING if (value := getattr(options, name)) is not None
    }
    sampling = _sampling(options, NEUTRAL_SAMPLING | defaults.given() | asked, model, schema)
    reasons = [pool.why_not_sample(sampling) for pool in model.pools]
    if pools := tuple(pool for pool, why in zip(model.pools, reasons, strict=True) if not why):
        return sampling, replace(model, pools=pools)
    reason = str(reasons[0])
    for name in NEUTRAL_SAMPLING:
        if name in reason and name not in asked:
            reason += (
                f" The model's defaults set {name}, so send {NEUTRAL_SAMPLING[name]:g} for it."
            )
    raise InvalidRequestError(reason)


def for_place(sampling: SamplingParams, seed: int | None, place: int) -> SamplingParams:
    """Only a prompt's first answer scores it, since that work cannot come from a prefix cache."""
    prompt_logprobs = None if place else sampling.prompt_logprobs
    return replace(sampling, seed=_seed(seed, place), prompt_logprobs=prompt_logprobs)


def _sampling(
    options: Options, chosen: Json, model: ResolvedModel, schema: str | None
) -> SamplingParams:
    # OpenAI's API takes a top_p of 0, which leaves one token. vLLM refuses it.
    top_k, top_p = (chosen["top_k"], chosen["top_p"]) if chosen["top_p"] else (1, 1.0)
    return SamplingParams(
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


# Checks a request against its model, and turns it into an engine's request for each answer.


AMPLE_TOKENS = 2048  # without max_tokens, a pool with this much room for the answer will do
MAX_PROMPT_LOGPROBS = 500_000  # in one reply, alternatives included
MAX_ANSWER_LOGPROBS = 1_000_000  # the same. In a stream too, where they wait for a slow reader
MAX_TOKEN_LENGTH = 32  # characters, on average over a whole context
LONG_PROMPT = 2000  # characters; a shorter one takes under a millisecond


@dataclass(frozen=True)
class Plan:
    order: Order
    model: ResolvedModel
    prompt_lengths: list[int]  # an answer's prompt is at `index // n`
    answers: list[OutputProcessor]

    @property
    def answers_per_run(self) -> int:
        """With no tokens of their own, a prompt's answers all come from one run of an engine."""
        options = self.order.options
        return options.n if options.max_tokens == 0 else 1

    def model_for(self, answer: OutputProcessor) -> ResolvedModel:
        """With only the pools that have room for it."""
        request, model = answer.request, self.model
        wanted = self.order.options.max_tokens or min(request.max_tokens, AMPLE_TOKENS)
        length = len(request.prompt) + wanted
        pools = tuple(pool for pool in model.pools if pool.context_for(model.base) >= length)
        return replace(model, pools=pools)


class Planner:
    def __init__(self) -> None:
        self._schemas = SchemaValidator()

    async def plan(
        self,
        model: ResolvedModel,
        codec: ModelTokenizer,
        order: Order,
        defaults: SamplingDefaults = NO_DEFAULTS,
    ) -> Plan:
        options = order.options
        _check(order, model)
        _check_answer_logprobs(order)
        form = await choose_output_format(order, codec)
        if form.schema:
            param = "tools" if form.has_calls else "json_schema"
            await self._schemas.check(codec.share, form.schema, param)
        sampling, model = sampling_of(options, defaults, model, form.schema)
        # A default of the whole context only lifts the base's.
        if defaults.max_tokens and defaults.max_tokens < model.base.context_length:
            order = replace(order, default_max_tokens=defaults.max_tokens)
        plan = Plan(order, model, [], [])
        for prompt in order.prompts:
            encoded = await _prepare(plan, codec, form.shown_in(prompt))
            how = sampling
            if form.schema and encoded.reasoning:
                how = replace(sampling, reasoning=await with_its_tokens(codec, encoded.reasoning))
            steps = _add_answers(plan, codec, form, how, encoded)
            await codec.processors.in_slices(codec.share, steps)
        _check_prompt_logprobs(sum(plan.prompt_lengths) * options.n, sampling)
        return plan


class _Encoded(NamedTuple):
    prompt: Prompt
    ids: list[int]
    reasoning: ReasoningTags | None = None  # with which its answers may begin


async def _prepare(plan: Plan, codec: ModelTokenizer, prompt: Prompt) -> _Encoded:
    ids = await _encode(plan.model, codec, prompt)
    if not (isinstance(prompt, Chat) and (reasoning := reasoning_after(codec, ids))):
        return _Encoded(prompt, ids)
    if not is_switched_off(prompt):
        return _Encoded(prompt, ids, reasoning)
    if not reasoning.is_open and ids != await _encode(plan.model, codec, switched_on(prompt)):
        return _Encoded(prompt, ids, reasoning)  # the template has its own way to say so
    closed = replace(prompt, prefill=empty_thought(reasoning))
    return _Encoded(prompt, await _encode(plan.model, codec, closed))


async def _encode(model: ResolvedModel, codec: ModelTokenizer, prompt: Prompt) -> list[int]:
    """The largest body takes seconds to tokenize, so its length is checked first."""
    text = to_json(prompt) if isinstance(prompt, Chat) else prompt
    length = 0 if isinstance(text, list) else len(text)
    if length > (most := LONG_PROMPT + MAX_TOKEN_LENGTH * model.largest_context):
        raise ContextLengthError(
            f"The prompt has over {most:,} characters, which is too many for the context of "
            f"{model.largest_context} tokens. Shorten it.",
            param="prompt",
        )
    return await codec.encode(prompt, is_long=length > LONG_PROMPT)


def _add_answers(
    plan: Plan,
    codec: ModelTokenizer,
    form: OutputFormat,
    sampling: SamplingParams,
    encoded: _Encoded,
) -> Iterator[None]:
    """One prompt's, a step for each."""
    model, order, options = plan.model, plan.order, plan.order.options
    prompt, ids = encoded.prompt, tuple(encoded.ids)
    max_tokens = _max_tokens(ids, model, order)
    max_tokens = min(max_tokens, _most_rated_tokens(order) or max_tokens)
    stop_token_ids = frozenset(options.stop_token_ids)
    if not options.ignore_eos:
        stop_token_ids |= frozenset(model.text.stop_token_ids)
    decoder = Decoder(codec, options.skip_special_tokens)
    echo = Echo(decoder, prompt if isinstance(prompt, str) else ids) if options.echo else None
    answer_to = partial(
        OutputProcessor, is_chat=isinstance(prompt, Chat), reasoning=encoded.reasoning
    )
    plan.prompt_lengths.append(len(ids))
    for place in range(options.n):
        index = len(plan.answers)
        request = EngineRequest(
            id=f"{order.id}-{index}",
            tenant=codec.share.tenant,
            digest=model.content.digest if model.content else None,
            prompt=ids,
            max_tokens=max_tokens,
            sampling=for_place(sampling, options.seed, place),
            stop_token_ids=stop_token_ids,
        )
        plan.answers.append(answer_to(index, request, codec, options, form.reader(), echo))
        yield


def _check(order: Order, model: ResolvedModel) -> None:
    options = order.options
    if not order.prompts:
        raise InvalidRequestError("The request has no prompt. Send at least one.", param="prompt")
    if (count := len(order.prompts) * options.n) > MAX_ANSWERS:
        raise InvalidRequestError(
            f"The request asks for {count} answers, and the limit is {MAX_ANSWERS}. Lower n, or "
            "send fewer prompts at a time.",
            param="n" if options.n > 1 else "prompt",
        )
    if options.echo and any(isinstance(prompt, Chat) for prompt in order.prompts):
        raise InvalidRequestError("echo is not for a chat. Send text or token ids.", param="echo")
    if options.max_tokens == 0 and not options.echo:
        raise InvalidRequestError("max_tokens may be 0 only with echo.", param="max_tokens")
    _check_ids("logit_bias", tuple(options.logit_bias), model)
    _check_ids("stop_token_ids", tuple(options.stop_token_ids), model)


def _check_ids(param: str, ids: tuple[int, ...], model: ResolvedModel) -> None:
    if ids and (min(ids) < 0 or max(ids) >= model.vocab_size):
        raise InvalidRequestError(
            f"The {param} has a token id outside the vocabulary of {model.label}, which runs "
            f"from 0 to {model.vocab_size - 1}.",
            param=param,
        )


def _check_prompt_logprobs(num_tokens: int, sampling: SamplingParams) -> None:
    top = sampling.prompt_logprobs
    if top is not None and (count := num_tokens * (1 + top)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"With echo, the reply would hold {count:,} log-probabilities of prompts, and the "
            f"limit is {MAX_PROMPT_LOGPROBS:,}. Lower logprobs, or send fewer prompts at a time.",
            param="logprobs",
        )


def _check_answer_logprobs(order: Order) -> None:
    most, wanted = _most_rated_tokens(order), order.options.max_tokens
    if most and wanted and wanted > most:
        raise InvalidRequestError(
            f"The reply could hold over {MAX_ANSWER_LOGPROBS:,} log-probabilities of answers, "
            f"which is the limit. Set max_tokens to {most} or less, or ask for fewer alternatives "
            "or answers.",
            param="max_tokens",
        )


def _most_rated_tokens(order: Order) -> int | None:
    """In each answer, if they have log-probabilities."""
    if (top := order.options.logprobs) is None:
        return None
    return MAX_ANSWER_LOGPROBS // (len(order.prompts) * order.options.n * (1 + top))


def _max_tokens(prompt: tuple[int, ...], model: ResolvedModel, order: Order) -> int:
    """At least 1, since an engine reports a prompt's log-probabilities with its first token."""
    if not prompt:
        raise InvalidRequestError("The prompt is empty. Send at least one token.", param="prompt")
    asked = order.options.max_tokens
    room, least = model.largest_context - len(prompt), asked or 1
    if room < least:
        remedy = f", or set max_tokens to {room} or less" if room > 0 else ""
        raise ContextLengthError(
            f"The prompt's {len(prompt)} tokens and the answer's {least} exceed the context of "
            f"{model.largest_context} tokens. Shorten the prompt{remedy}.",
            param="max_tokens" if room > 0 else "prompt",
        )
    _check_ids("prompt", prompt, model)
    return min(room, order.default_max_tokens or room) if asked is None else least


# Gives a request's chats what their model was trained with, and the request's own settings.


SHORT_TEXT = 32  # characters


def with_defaults(order: Order, text: TextFormat) -> Order:
    options = order.options
    if not all(isinstance(prompt, Chat) for prompt in order.prompts):
        if options.chat_template_kwargs:
            raise _only_for_a_chat("chat_template_kwargs")
        if options.reasoning_effort not in ("", "none"):
            raise _only_for_a_chat("reasoning_effort")
    switches = switches_for(options.reasoning_effort, text.chat_template or "")
    variables = text.template_variables | switches | options.chat_template_kwargs
    if not (variables or text.system_prompt):
        return order

    def completed(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Chat):
            return prompt
        messages = prompt.messages
        if text.system_prompt and messages and all(each["role"] != "system" for each in messages):
            messages = [{"role": "system", "content": text.system_prompt}, *messages]
        return replace(prompt, messages=messages, variables=variables)

    return replace(order, prompts=list(map(completed, order.prompts)))


def needs_a_sandbox(order: Order) -> bool:
    """Even a base's template may repeat a variable for each message, or count up to it."""
    chat = next((prompt for prompt in order.prompts if isinstance(prompt, Chat)), None)
    return chat is not None and not all(
        isinstance(value, bool | None) or (isinstance(value, str) and len(value) <= SHORT_TEXT)
        for value in chat.variables.values()
    )


def _only_for_a_chat(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} is for a chat. Send messages.", param=param)
