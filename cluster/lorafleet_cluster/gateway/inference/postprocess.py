"""Postprocessing: turns an engine's tokens into the text, reasoning and tool calls of answers."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.events import (
    CompletionOutput,
    Finished,
    Logprobs,
    ReasoningDelta,
    Served,
    TextDelta,
)
from lorafleet_cluster.gateway.inference.detokenizer import Decoder, Detokenizer, StopChecker
from lorafleet_cluster.gateway.inference.reasoning import ReasoningParser
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.inference.tool_parsers import ToolParser
from lorafleet_cluster.gateway.request import GenerationOptions
from lorafleet_cluster.gateway.routing.dispatcher import RoutedOutput
from lorafleet_deployments.protocol import (
    EngineOutput,
    EngineRequest,
    FinishReason,
    ReasoningTags,
    Token,
)

PART_TOKENS, PART_LOGPROBS = 128, 256  # at most, so that a part takes a millisecond or two


@dataclass(frozen=True)
class EngineRun:
    """One request to an engine, and the answers that are made from its tokens."""

    request: EngineRequest
    model: ResolvedModel  # with only the pools that can run it
    answers: list["OutputProcessor"]  # more than one only if they echo a prompt and add nothing


async def postprocess(
    run: EngineRun, outputs: AsyncGenerator[RoutedOutput, None]
) -> AsyncGenerator[CompletionOutput, None]:
    """Yields the parts of a run's answers, and closes `outputs` at a stop string."""
    answer, *alike = run.answers
    async with aclosing(outputs):
        async for routed in outputs:
            for output in answer.split(routed.reply.output):
                part = _attributed(await answer.add(output), run.model, routed)
                if part.finished:
                    break
                yield part
            if part.finished:
                break
    yield part  # only now, so that a stop string has stopped the engine
    for answer in alike:
        yield _attributed(await answer.add(output), run.model, routed)


def _attributed(
    part: CompletionOutput, model: ResolvedModel, routed: RoutedOutput
) -> CompletionOutput:
    """Adds which model answered, and where."""
    part.model = model.label
    part.served = served = Served(
        pool=routed.pool.name,
        replica=routed.reply.replica,
        digest=model.content.digest if model.content else "",
        tier=routed.reply.tier,
        quantization=routed.reply.quantization,
    )
    if part.is_first or part.finished:
        served.other_base = model.other_base
    if part.is_first:
        served.route = routed.route
    if part.finished:
        served.seconds = routed.seconds
    return part


class OutputProcessor:
    """Makes one answer's parts: detokenizes, then finds stop strings, reasoning and tool calls."""

    def __init__(
        self,
        index: int,
        request: EngineRequest,
        tokenizer: ModelTokenizer,
        options: GenerationOptions,
        tool_parser: ToolParser,
        echo: "Echo | None" = None,
        *,
        stands_alone: bool = False,  # its text begins a message, and does not continue the prompt's
        reasoning: ReasoningTags | None = None,
    ) -> None:
        self._index = index
        self._request = request
        self._tokenizer = tokenizer
        self._is_prompts_first = index % options.n == 0
        self._wants_tokens = options.max_tokens != 0
        self._tool_parser = tool_parser
        self._echo = echo
        tags = reasoning.markers if reasoning else ()
        sought = (*options.stop, *tool_parser.markers, *tags)
        decoder = Decoder(tokenizer, options.skip_special_tokens, sought)
        self._detokenizer = Detokenizer(decoder, () if stands_alone else request.prompt)
        self._reasoning_parser = ReasoningParser(reasoning) if reasoning else None
        self._stop_checker = StopChecker(options.stop, options.include_stop_str_in_output)
        self._shows_stop_token = options.include_stop_str_in_output
        self._num_tokens = self._num_reasoning_tokens = self._num_cached_tokens = 0
        self._num_characters = 0

    def split(self, output: EngineOutput) -> Iterator[EngineOutput]:
        """Cuts an output into ones that are short enough for `add`."""
        size = min(PART_TOKENS, PART_LOGPROBS // (1 + (self._request.sampling.logprobs or 0)))
        if len(output.tokens) <= size:
            yield output
            return
        for start in range(0, len(output.tokens), size):
            reason = output.finish_reason if start + size >= len(output.tokens) else None
            yield replace(output, tokens=output.tokens[start : start + size], finish_reason=reason)

    async def add(self, output: EngineOutput) -> CompletionOutput:
        """Returns the answer's next part, which is `finished` if the answer ends here."""
        slicer, share = self._tokenizer.slicer, self._tokenizer.share
        if self._num_tokens or not (echo := self._echo):
            return await slicer.call(share, partial(self._process, output))
        has_the_scores = self._is_prompts_first or not echo.is_scored
        await (echo.make(output.prompt) if has_the_scores else echo.wait())
        self._num_characters = len(echo.text)
        part = await slicer.call(share, partial(self._process, output))
        if echo.is_shown:
            part.content.insert(0, TextDelta(echo.text))  # apart, as each addition would copy it
        part.prompt_logprobs = echo.logprobs
        return part

    def _process(self, output: EngineOutput) -> CompletionOutput:
        part = CompletionOutput(self._index)
        if not self._num_tokens:
            part.prompt_token_ids = self._request.prompt
            self._num_cached_tokens = output.cached_tokens
        if not self._wants_tokens:
            return self._finish(part, "length")
        for token in output.tokens:
            self._add_token(part, token)
            if self._stop_checker.is_reached or self._tool_parser.is_done:
                return self._finish(part, "stop")
        if reason := output.finish_reason:
            self._add_text(part, self._detokenizer.flush())
            return self._finish(part, "stop" if self._stop_checker.is_reached else reason)
        return part

    def _add_token(self, part: CompletionOutput, token: Token) -> None:
        part.token_ids.append(token.id)
        self._num_tokens += 1
        if token.logprob is not None:
            if part.logprobs is None:
                part.logprobs = Logprobs(self._tokenizer.token_bytes)
            part.logprobs.append(token, self._num_characters)
        parser = self._reasoning_parser
        was_thinking = parser and parser.is_thinking
        if token.id not in self._request.stop_token_ids or self._shows_stop_token:
            self._add_text(part, self._detokenizer.add(token.id))
        if was_thinking or (parser and parser.is_thinking):
            self._num_reasoning_tokens = self._num_tokens

    def _add_text(self, part: CompletionOutput, text: str) -> None:
        self._num_characters += len(text)
        may_stop = self._num_tokens > self._request.sampling.min_tokens
        self._parse(part, self._stop_checker.add(text, may_stop))

    def _parse(self, part: CompletionOutput, text: str, is_last: bool = False) -> None:
        if self._reasoning_parser:
            thought, text = self._reasoning_parser.add(text, is_last)
            part.add_text(thought, ReasoningDelta)
        self._tool_parser.read(text, part)

    def _finish(self, part: CompletionOutput, reason: FinishReason) -> CompletionOutput:
        self._parse(part, self._stop_checker.flush(), is_last=True)
        self._tool_parser.finish(part)
        part.finished = Finished(
            "tool_calls" if reason == "stop" and self._tool_parser.num_calls else reason,
            prompt_tokens=len(self._request.prompt) if self._is_prompts_first else 0,
            output_tokens=self._num_tokens,
            cached_tokens=self._num_cached_tokens if self._is_prompts_first else 0,
            reasoning_tokens=self._num_reasoning_tokens,
            stop_string=self._stop_checker.found,
        )
        return part


class Echo:
    """A prompt's text and log-probabilities. They are made once, for all its answers."""

    def __init__(
        self,
        decoder: Decoder,
        prompt: str | Sequence[int],
        is_shown: bool = True,
        is_scored: bool = True,
    ) -> None:
        self.is_shown, self.is_scored = is_shown, is_scored
        self.text = ""  # that begins each answer
        self.logprobs = Logprobs(decoder.tokenizer.token_bytes)
        self._tokenizer, self._decode = decoder.tokenizer, decoder.decode
        self._prompt = prompt
        self._is_begun = False
        self._is_made = asyncio.Event()

    async def make(self, tokens: Sequence[Token]) -> None:
        """Makes it, unless another answer has. `tokens` are the prompt's, if they were scored."""
        if not self._is_begun:
            self._is_begun = True
            await self._tokenizer.slicer.in_slices(self._tokenizer.share, self._steps(tokens))
            self._is_made.set()
        await self.wait()

    async def wait(self) -> None:
        """Waits for the answer that makes it. If that fails, so does the request."""
        await self._is_made.wait()

    def _steps(self, tokens: Sequence[Token]) -> Iterator[None]:
        prompt = self._prompt
        text = prompt if isinstance(prompt, str) else self._decode(prompt)
        self.text = text if self.is_shown else ""
        utf8, characters = text.encode(), codecs.getincrementaldecoder("utf-8")("replace")
        position = offset = 0  # in bytes, and in characters
        for token in tokens:
            self.logprobs.append(token, offset)
            piece = self._tokenizer.token_bytes(token.id)
            if not utf8.startswith(piece, position):  # the tokenizer added it, or a space to it
                piece = self._decode([token.id]).encode()
            position += len(piece)
            offset = min(offset + len(characters.decode(piece)), len(text))
            yield
