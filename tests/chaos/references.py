"""The requests that a run makes, and their answers from PEFT's logits, with no fleet at all."""

import json
import re
import string

import torch
from transformers import AutoTokenizer

from lorafleet_deployments.engines.builtin.sampler import draw, process_logits, truncate
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.grammar import GrammarCompiler
from lorafleet_deployments.protocol import EngineRequest, SamplingParams
from tests import models
from tests.chaos.history import Reference

LENGTH = 200  # long enough for a fault to land in the middle
MARGIN = 1e-4  # between two logits. Rounding, which varies with the batch, decides a closer race
EOS = models.SHAPE["eos_token_id"]
WORDS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 25}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
SAMPLING = {
    "greedy": {"temperature": 0},
    "stop": {"temperature": 0.8},
    "penalties": {"temperature": 0.8} | PENALTIES,
    "schema": {"temperature": 0.8, "json_schema": WORDS | {"maxItems": 25}},
}


class DeadHeatError(Exception):
    """The request has more than one right answer."""


def make_cases(base, adapters, rng, history):
    """Returns each case's arguments for `complete`, and adds its references to the history."""
    oracles = [Oracle(base, adapter) for adapter in adapters]
    cases = {}
    for case, sampling in SAMPLING.items():
        while case not in cases:
            letters = rng.choices(string.ascii_lowercase, k=rng.randint(10, 40))
            arguments = sampling | {"prompt": "".join(letters), "seed": rng.randrange(2**31)}
            arguments |= {"max_tokens": LENGTH, "ignore_eos": case != "schema"}
            try:
                answers = [oracle.generate(arguments) for oracle in oracles]
            except DeadHeatError:
                continue
            if case == "stop":
                arguments["stop"] = [_late_words(oracles[0].decode(each)) for each in answers]
            cases[case] = arguments
        for weights, answer in enumerate(answers):
            history.add(Reference(case, weights, *oracles[weights].finish(cases[case], answer)))
    return cases


class Oracle:
    def __init__(self, base, adapter):
        self._model = models.load_peft(base, adapter)
        self._tokenizer = AutoTokenizer.from_pretrained(base)
        self._vocabulary = GrammarCompiler(base, models.VOCAB_SIZE)

    def decode(self, token_ids):
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    @torch.inference_mode()
    def generate(self, arguments):
        request = self._request(arguments)
        sequence = Sequence(request, models.VOCAB_SIZE)
        sequence.matcher = self._vocabulary.compile_request(request)
        answer, unread, cache = [], list(request.prompt), None
        while len(answer) < request.max_tokens and request.stop_token_ids.isdisjoint(answer[-1:]):
            output = self._model(torch.tensor([unread]), cache=cache, use_cache=True)
            scores = process_logits(output.logits[0, -1].numpy(), sequence)
            token_id = _clear_winner(scores, request.sampling, len(request.prompt) + len(answer))
            sequence.append_token(token_id)
            answer.append(token_id)
            unread, cache = [token_id], output.cache
        return answer

    def finish(self, arguments, answer):
        """The prompt's length, and the tokens, text and finish reason that a caller should get."""
        request = self._request(arguments)
        for length in range(1, len(answer) + 1):
            text = self.decode(answer[:length])
            if found := [text.find(stop) for stop in arguments.get("stop", ()) if stop in text]:
                return len(request.prompt), answer[:length], text[: min(found)], "stop"
        reason = "stop" if answer[-1] in request.stop_token_ids else "length"
        return len(request.prompt), answer, text, reason

    def _request(self, arguments):
        sampling = {n: arguments[n] for n in ("temperature", "seed", *PENALTIES) if n in arguments}
        if "json_schema" in arguments:
            sampling["json_schema"] = json.dumps(arguments["json_schema"])
        prompt = tuple(self._tokenizer.encode(arguments["prompt"]))
        stop_ids = frozenset(() if arguments["ignore_eos"] else [EOS])
        return EngineRequest("", "", None, prompt, LENGTH, SamplingParams(**sampling), stop_ids)


def _clear_winner(scores, sampling, position):
    winner = draw(truncate(scores, sampling), sampling, position)
    scores[winner] -= MARGIN
    if draw(truncate(scores, sampling), sampling, position) != winner:
        raise DeadHeatError
    return winner


def _late_words(text):
    """The last that are longer than any token, so that they span several."""
    return re.findall(r"[ -~]{4}", text)[-1]
