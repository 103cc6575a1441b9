"""Preprocessing: checks a request against its model, and makes the engine's requests for it."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from lorafleet.errors import ContextLengthError, InvalidRequestError
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.inference import reasoning
from lorafleet_cluster.gateway.inference.detokenizer import Decoder
from lorafleet_cluster.gateway.inference.postprocess import Echo, EngineRun, OutputProcessor
from lorafleet_cluster.gateway.inference.structured_output import (
    OutputFormat,
    SchemaValidator,
    choose_output_format,
)
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer, TokenizerCache
from lorafleet_cluster.gateway.request import MAX_ANSWERS, Chat, InferenceRequest, Json, Prompt
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.protocol import EngineRequest, ReasoningTags, SamplingParams
from lorafleet_store.fleet.load import Group
from lorafleet_store.records import NEUTRAL_SAMPLING, SamplingDefaults, TextFormat

NO_DEFAULTS = SamplingDefaults()
AMPLE_TOKENS = 2048  # without max_tokens, a pool with this much room for the answer will do
MAX_PROMPT_LOGPROBS = 500_000  # in one reply, alternatives included
MAX_ANSWER_LOGPROBS = 1_000_000  # the same. In a stream too, where they wait for a slow reader
MAX_BARE_LOGPROBS = 1 << 22  # in place of that, if they have no alternatives
MAX_REPLY_TOKENS = 1 << 24  # of its answers, and again of the prompts that they repeat
MAX_TOKEN_LENGTH = 32  # characters, on average over a whole context
LONG_PROMPT = 2000  # characters; a shorter one takes under a millisecond to tokenize
SHORT_VARIABLE = 32  # characters; a base's template renders such a variable outside the sandbox


@dataclass(frozen=True)
class PreparedRequest:
    prompt_lengths: list[int]  # in tokens
    runs: list[EngineRun]


class PromptTokens(NamedTuple):
    ids: Sequence[int]
    model: ResolvedModel
    tokenizer: ModelTokenizer


class _TokenizedPrompt(NamedTuple):
    prompt: Prompt
    ids: tuple[int, ...]
    reasoning: ReasoningTags | None = None  # with which its answers may begin


class Preprocessor:
    def __init__(self, tokenizers: TokenizerCache, sources: Mapping[str, BaseSource]) -> None:
        self._tokenizers = tokenizers
        self._sources = sources  # by base. Reconfiguring replaces its values
        self._schemas = SchemaValidator()

    async def prepare(
        self, request: InferenceRequest, model: ResolvedModel, share: Share, request_id: str
    ) -> PreparedRequest:
        request = with_chat_defaults(request, model.text)
        tokenizer = await self._tokenizers.get(
            share, model.base, model.own_text, needs_a_sandbox(request)
        )
        defaults = sampling_defaults(model, self._sources[model.base.id])
        # A default of the whole context only lifts the base's.
        if defaults.max_tokens and defaults.max_tokens < model.base.context_length:
            request = request.model_copy(update={"default_max_tokens": defaults.max_tokens})
        params = _sampling_params(request, defaults, model)
        _check(request, params, model)
        model = _with_pools_for_tokens(model, "logit_bias", request.logit_bias)
        model = _with_pools_for_tokens(model, "stop_token_ids", request.stop_token_ids)

        output_format = await choose_output_format(request, tokenizer)
        if schema := output_format.schema:
            param = "tools" if output_format.has_calls else "json_schema"
            await self._schemas.check(share, schema, param)
            params = replace(params, json_schema=schema, calls=output_format.calls)
        if grammar := request.grammar:
            await self._schemas.check(share, grammar, "structured_outputs")
            params = replace(params, grammar=grammar)
        model = _with_pools_that_can_sample(model, params, request)

        prepared, echoed = PreparedRequest([], []), list[int]()
        builder = _RunBuilder(request_id, request, model, tokenizer, output_format)
        firsts = _first_positions(request.prompts)
        num_alike = Counter(firsts)
        for number, (prompt, first) in enumerate(zip(request.prompts, firsts, strict=True)):
            tokenized = await _tokenize(output_format.shown_in(prompt), request, model, tokenizer)
            own_params = params
            if params.is_constrained and tokenized.reasoning:
                tags = await reasoning.with_tag_tokens(tokenizer, tokenized.reasoning)
                own_params = replace(params, reasoning=tags)
            group = Group(f"{request_id}-{first}", num_alike[first] * request.n, len(tokenized.ids))
            runs = builder.runs(number, tokenized, own_params, group if group.size > 1 else None)
            prepared.runs.extend(await tokenizer.slicer.in_slices(share, runs))
            prepared.prompt_lengths.append(len(tokenized.ids))
            if request.echo and not isinstance(prompt, str):  # text has had to fit a body already
                echoed += tokenized.ids
        if echoed:
            await tokenizer.check_spelling_fits(echoed, "echo")
        _check_repeated_prompts(sum(prepared.prompt_lengths) * request.n, request, params)
        return prepared

    async def tokenize(
        self, request: InferenceRequest, model: ResolvedModel, share: Share
    ) -> PromptTokens:
        """Returns the tokens that `prepare` makes of a request's one prompt, even if too many."""
        request = with_chat_defaults(request, model.text)
        tokenizer = await self._tokenizers.get(
            share, model.base, model.own_text, needs_a_sandbox(request)
        )
        output_format = await choose_output_format(request, tokenizer)
        prompt = output_format.shown_in(request.prompts[0])
        tokenized = await _tokenize(prompt, request, model, tokenizer)
        return PromptTokens(tokenized.ids, model, tokenizer)

    async def detokenize(self, ids: Sequence[int], model: ResolvedModel, share: Share) -> str:
        """Returns the text of up to a context of tokens, special ones included."""
        if len(ids) > model.largest_context:
            raise ContextLengthError(
                f"The {len(ids)} tokens exceed the context of {model.largest_context} tokens. "
                "Send fewer at a time.",
                param="tokens",
            )
        _check_in_vocabulary(model, "tokens", ids)
        tokenizer = await self._tokenizers.get(share, model.base, model.own_text)
        await tokenizer.check_spelling_fits(ids, "tokens")
        return await tokenizer.slicer.in_a_thread(share, partial(tokenizer.decode, ids))


# Defaults


def with_chat_defaults(request: InferenceRequest, text: TextFormat) -> InferenceRequest:
    """Gives the request's chats their model's system prompt, and the template's variables."""
    if not all(isinstance(prompt, Chat) for prompt in request.prompts):
        if request.chat_template_kwargs:
            raise _only_for_a_chat("chat_template_kwargs")
        if request.reasoning_effort not in ("", "none"):
            raise _only_for_a_chat("reasoning_effort")
        if request.continue_final_message:
            raise _only_for_a_chat("continue_final_message")
    request = _with_chat_ending(request)
    switches = reasoning.effort_variables(request.reasoning_effort, text.chat_template or "")
    variables = text.template_variables | switches | request.chat_template_kwargs
    if not (variables or text.system_prompt):
        return request

    def completed(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Chat):
            return prompt
        messages = prompt.messages
        if text.system_prompt and messages and all(each["role"] != "system" for each in messages):
            messages = [{"role": "system", "content": text.system_prompt}, *messages]
        return replace(prompt, messages=messages, variables=variables)

    return request.model_copy(update={"prompts": list(map(completed, request.prompts))})


def _with_chat_ending(request: InferenceRequest) -> InferenceRequest:
    """Marks the chats of a request that wants no generation prompt after them."""
    is_continued = request.continue_final_message
    if is_continued and request.add_generation_prompt:
        raise InvalidRequestError(
            "A message that is continued has no generation prompt. Set only one of "
            "continue_final_message and add_generation_prompt.",
            param="add_generation_prompt",
        )
    if not is_continued and request.add_generation_prompt is not False:
        return request
    prompts = [
        replace(each, add_generation_prompt=False, continue_final_message=is_continued)
        if isinstance(each, Chat)
        else each
        for each in request.prompts
    ]
    return request.model_copy(update={"prompts": prompts})


def sampling_defaults(model: ResolvedModel, source: BaseSource) -> SamplingDefaults:
    """Merges the defaults: the version's go before the operator's, and those before the base's."""
    defaults = source.sampling.over(model.base.text.sampling or NO_DEFAULTS)
    own = model.own_text and model.own_text.sampling
    return own.over(defaults) if own else defaults


def _sampling_params(
    request: InferenceRequest, defaults: SamplingDefaults, model: ResolvedModel
) -> SamplingParams:
    """Lays the request's sampling options over its model's defaults."""
    chosen: Json = NEUTRAL_SAMPLING | defaults.given() | request.sampling_options()
    chosen.pop("max_tokens", None)
    if "seed" not in chosen:
        chosen["seed"] = secrets.randbits(63)
    if not chosen["top_p"]:  # OpenAI's API takes 0, which leaves one token. vLLM refuses it
        chosen |= {"top_k": 1, "top_p": 1.0}
    if not 0 < chosen["top_k"] < model.vocab_size:
        chosen["top_k"] = None
    if request.echo:
        chosen.setdefault("prompt_logprobs", chosen.get("logprobs"))
    return SamplingParams(**chosen)


def _with_pools_that_can_sample(
    model: ResolvedModel, params: SamplingParams, request: InferenceRequest
) -> ResolvedModel:
    """Drops the pools whose engine lacks an option in use. With none left, refuses the request."""
    reasons = [pool.why_not_sample(params) for pool in model.pools]
    if pools := tuple(pool for pool, why in zip(model.pools, reasons, strict=True) if not why):
        return replace(model, pools=pools)
    reason = str(reasons[0])
    for name, neutral in NEUTRAL_SAMPLING.items():
        if name in reason and name not in request.sampling_options():
            reason += f" The model's defaults set {name}, so send {neutral:g} for it."
    raise InvalidRequestError(reason)


# Tokenizing


def needs_a_sandbox(request: InferenceRequest) -> bool:
    """Whether the request's template variables could make even a base's template costly.

    A template may repeat a variable for each message, or count up to it.
    """
    chat = next((prompt for prompt in request.prompts if isinstance(prompt, Chat)), None)
    return chat is not None and not all(
        isinstance(value, bool | None) or (isinstance(value, str) and len(value) <= SHORT_VARIABLE)
        for value in chat.variables.values()
    )


async def _tokenize(
    prompt: Prompt, request: InferenceRequest, model: ResolvedModel, tokenizer: ModelTokenizer
) -> _TokenizedPrompt:
    """Tokenizes a prompt, with thinking switched off if its chat asks for that."""
    encode = partial(
        _encode,
        model=model,
        tokenizer=tokenizer,
        add_special_tokens=request.add_special_tokens,
        max_length=_max_prompt_length(request, model),
    )
    ids = await encode(prompt)
    if not (isinstance(prompt, Chat) and (tags := reasoning.tags_after(tokenizer, ids))):
        return _TokenizedPrompt(prompt, ids)
    if not prompt.add_generation_prompt:
        return _TokenizedPrompt(prompt, ids, reasoning.tags_in_progress(prompt, tags))
    if not reasoning.is_switched_off(prompt):
        return _TokenizedPrompt(prompt, ids, tags)
    if not tags.is_open and ids != await encode(reasoning.switched_on(prompt)):
        return _TokenizedPrompt(prompt, ids, tags)  # the template has its own way to say so
    closed = replace(prompt, prefill=reasoning.empty_thought(tags))
    return _TokenizedPrompt(prompt, await encode(closed))


def _max_prompt_length(request: InferenceRequest, model: ResolvedModel) -> int | None:
    """Returns how many of a prompt's tokens are kept, or None for all."""
    length, context = request.truncate_prompt_tokens, model.largest_context
    if length == -1:
        return max(context - (request.max_tokens or 1), 1)
    if length is not None and not 0 < length <= context:
        raise InvalidRequestError(
            f"truncate_prompt_tokens must be from 1 to {context}, or -1 for as many as fit.",
            param="truncate_prompt_tokens",
        )
    return length


async def _encode(
    prompt: Prompt,
    model: ResolvedModel,
    tokenizer: ModelTokenizer,
    add_special_tokens: bool | None = None,
    max_length: int | None = None,
) -> tuple[int, ...]:
    """Encodes a prompt that may fit. The largest body would take seconds to tokenize."""
    text = to_json(prompt) if isinstance(prompt, Chat) else prompt
    length = 0 if isinstance(text, list) else len(text)
    if length > (most := LONG_PROMPT + MAX_TOKEN_LENGTH * model.largest_context):
        raise ContextLengthError(
            f"The prompt has over {most:,} characters, which is too many for the context of "
            f"{model.largest_context} tokens. Shorten it.",
            param="prompt",
        )
    return tuple(
        await tokenizer.encode(prompt, length > LONG_PROMPT, add_special_tokens, max_length)
    )


# The engine's requests


def _first_positions(prompts: Sequence[Prompt]) -> list[int]:
    """Returns where each text or list of ids first comes. Some trainers repeat them for `n`."""
    seen: dict[object, int] = {}
    return [
        number if isinstance(prompt, Chat) else seen.setdefault(_hashable(prompt), number)
        for number, prompt in enumerate(prompts)
    ]


def _hashable(prompt: str | list[int]) -> object:
    return prompt if isinstance(prompt, str) else tuple(prompt)


@dataclass(frozen=True)
class _RunBuilder:
    request_id: str
    request: InferenceRequest
    model: ResolvedModel
    tokenizer: ModelTokenizer
    output_format: OutputFormat

    def runs(
        self, number: int, tokenized: _TokenizedPrompt, params: SamplingParams, group: Group | None
    ) -> Iterator[EngineRun]:
        """Yields a run for each of the `n` answers to the prompt at position `number`."""
        request, share = self.request, self.tokenizer.share
        prompt, ids, tags = tokenized
        model = _with_pools_for_tokens(self.model, "prompt", ids)
        max_tokens = _max_tokens(ids, model, request)
        max_tokens = min(max_tokens, _share_of_the_reply(request, params)[0])
        if params.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"The answer may have only {max_tokens} tokens. Lower min_tokens, or raise "
                "max_tokens.",
                param="min_tokens",
            )
        ample = max(AMPLE_TOKENS, params.min_tokens)
        length = len(ids) + (request.max_tokens or min(max_tokens, ample))
        pools = tuple(pool for pool in model.pools if pool.context_for(model.base) >= length)
        model = replace(model, pools=pools)
        stop_token_ids = frozenset(request.stop_token_ids)
        if not request.ignore_eos:
            stop_token_ids |= frozenset(model.text.stop_token_ids)
        echo = None
        if (is_scored := params.prompt_logprobs is not None) or request.echo:
            decoder = Decoder(self.tokenizer, request.skip_special_tokens)
            may_be_cut = len(ids) == _max_prompt_length(request, self.model)
            source = prompt if isinstance(prompt, str) and not may_be_cut else ids
            echo = Echo(decoder, source, request.echo, is_scored)

        for place in range(request.n):
            index = number * request.n + place
            engine_request = EngineRequest(
                id=f"{self.request_id}-{index}",
                tenant=share.tenant,
                digest=model.content.digest if model.content else None,
                prompt=ids,
                max_tokens=max_tokens,
                sampling=_for_a_later_answer(params, place) if place else params,
                stop_token_ids=stop_token_ids,
                weight=share.weight,
                cache_salt=request.cache_salt,
                priority=request.priority,
                group=group,
                is_background=request.is_background,
                has_stop_strings=bool(request.stop),
            )
            answer = OutputProcessor(
                index,
                engine_request,
                self.tokenizer,
                request,
                self.output_format.new_parser(),
                echo,
                stands_alone=isinstance(prompt, Chat) and not prompt.continue_final_message,
                reasoning=tags,
            )
            if place == 0 or request.max_tokens != 0:
                run = EngineRun(engine_request, model, [answer])
                yield run
            else:  # with no tokens of their own, a prompt's answers all come from its first run
                run.answers.append(answer)


def _for_a_later_answer(params: SamplingParams, place: int) -> SamplingParams:
    """Gives a prompt's later answer its own seed. The first is what the prompt would get alone.

    Only the first scores the prompt, since that work cannot come from a prefix cache. The seed is
    hashed, because `seed + place` would repeat the answers of the next seed.
    """
    digest = hashlib.sha256(f"{params.seed}/{place}".encode()).digest()
    return replace(params, seed=int.from_bytes(digest[:8], signed=True), prompt_logprobs=None)


# Limits


def _check(request: InferenceRequest, params: SamplingParams, model: ResolvedModel) -> None:
    """Refuses whatever is wrong regardless of the prompts' tokens."""
    if not request.prompts:
        raise InvalidRequestError("The request has no prompt. Send at least one.", param="prompt")
    if request.num_answers > MAX_ANSWERS:
        raise InvalidRequestError(
            f"The request asks for {request.num_answers} answers, and the limit is {MAX_ANSWERS}. "
            "Lower n, or send fewer prompts at a time.",
            param="n" if request.n > 1 else "prompt",
        )
    if request.echo and any(isinstance(prompt, Chat) for prompt in request.prompts):
        raise InvalidRequestError("echo is not for a chat. Send text or token ids.", param="echo")
    if request.max_tokens == 0 and not request.echo:
        raise InvalidRequestError("max_tokens may be 0 only with echo.", param="max_tokens")
    most, limit = _share_of_the_reply(request, params)
    if request.max_tokens and most < request.max_tokens <= model.largest_context:
        fewer = "alternatives or answers" if params.logprobs else "answers"
        raise InvalidRequestError(
            f"The reply could hold over {limit} of answers, which is the limit. Set max_tokens to "
            f"{most} or less, or ask for fewer {fewer}.",
            param="max_tokens",
        )


def _check_in_vocabulary(model: ResolvedModel, param: str, ids: Collection[int]) -> None:
    if ids and (min(ids) < 0 or max(ids) >= model.vocab_size):
        raise InvalidRequestError(
            f"The {param} has a token id outside the vocabulary of {model.label}, which runs "
            f"from 0 to {model.vocab_size - 1}.",
            param=param,
        )


def _with_pools_for_tokens(model: ResolvedModel, param: str, ids: Collection[int]) -> ResolvedModel:
    """Drops the pools that lack one of these tokens. With none left, refuses the request."""
    if not ids:
        return model
    _check_in_vocabulary(model, param, ids)
    if not (pools := model.pools_with_token(last := max(ids))):
        raise InvalidRequestError(
            f"The {param} has the token {last}, which {model.label} added and never trained, such "
            "as a pad token. Only the built-in engine reads those. Leave it out, or add a pool "
            "of that engine.",
            param=param,
        )
    return replace(model, pools=pools)


def _check_repeated_prompts(
    num_tokens: int, request: InferenceRequest, params: SamplingParams
) -> None:
    """Refuses a reply that would hold too much of its prompts, which have `num_tokens` in all."""
    is_chat = isinstance(request.prompts[0], Chat)  # whose reply has its prompt only once
    is_repeated = request.echo or (request.return_prompt_token_ids and not is_chat)
    if is_repeated and num_tokens > MAX_REPLY_TOKENS:
        raise InvalidRequestError(
            f"The answers would repeat {num_tokens:,} tokens of prompts, and the limit is "
            f"{MAX_REPLY_TOKENS:,}. Lower n, or leave out echo and return_token_ids.",
            param="n",
        )
    top = params.prompt_logprobs
    if top is not None and (count := num_tokens * (1 + top)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"The reply would hold {count:,} log-probabilities of prompts, and the limit is "
            f"{MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives, or send fewer prompts.",
            param="logprobs",
        )


def _share_of_the_reply(request: InferenceRequest, params: SamplingParams) -> tuple[int, str]:
    """Returns how long each answer may be, and in words the limit that they share."""
    if params.logprobs is None:
        return MAX_REPLY_TOKENS // request.num_answers, f"{MAX_REPLY_TOKENS:,} tokens"
    limit = MAX_ANSWER_LOGPROBS if params.logprobs else MAX_BARE_LOGPROBS
    return limit // (request.num_answers * (1 + params.logprobs)), f"{limit:,} log-probabilities"


def _max_tokens(prompt: tuple[int, ...], model: ResolvedModel, request: InferenceRequest) -> int:
    """Returns the engine's max_tokens, and refuses a prompt that does not fit the context.

    It is at least 1, since an engine reports a prompt's log-probabilities with its first token.
    """
    if not prompt:
        raise InvalidRequestError("The prompt is empty. Send at least one token.", param="prompt")
    asked = request.max_tokens
    room, least = model.largest_context - len(prompt), asked or 1
    if room < least:
        remedy = f", or set max_tokens to {room} or less" if room > 0 else ""
        raise ContextLengthError(
            f"The prompt's {len(prompt)} tokens and the answer's {least} exceed the context of "
            f"{model.largest_context} tokens. Shorten the prompt{remedy}.",
            param="max_tokens" if room > 0 else "prompt",
        )
    return min(room, request.default_max_tokens or room) if asked is None else least


def _only_for_a_chat(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} is for a chat. Send messages.", param=param)
