"""transformers and PEFT behind just enough of /v1/completions: greedy, streamed, ids in.

Requests that arrive together run as one mixed batch, to its end. Arguments: PORT MODEL ADAPTER...
"""

import asyncio
import json
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch
import uvicorn
from peft import LoraConfig, PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.routing import Route
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.assets import BASE_ID, WEIGHTS
from benchmarks.speed.server import HOST

BATCH_WAIT_S = 0.02  # with no arrival for this long, a batch starts


@dataclass
class QueuedRequest:
    body: dict[str, Any]
    send: Callable[[dict[str, Any]], object]
    answer: list[int] = field(default_factory=list)


class StaticBatch:
    """A streamer, as `generate` calls it."""

    def __init__(self, requests: list[QueuedRequest], tokenizer: Any) -> None:
        self._requests, self._tokenizer = requests, tokenizer

    def run(self, model: Any) -> None:
        bodies = [request.body for request in self._requests]
        prompts = [body["prompt"] for body in bodies]
        longest = max(map(len, prompts))
        names = ["__base__" if body["model"] == BASE_ID else body["model"] for body in bodies]
        model.generate(
            torch.tensor([[0] * (longest - len(p)) + p for p in prompts]),
            attention_mask=torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts]),
            max_new_tokens=max(body["max_tokens"] for body in bodies),
            do_sample=False,
            eos_token_id=None,
            streamer=self,
            **({"adapter_names": names} if isinstance(model, PeftModel) else {}),
        )

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() > 1:  # the prompts
            return
        for request, token in zip(self._requests, tokens.tolist(), strict=True):
            request.answer.append(token)
            if (left := request.body["max_tokens"] - len(request.answer)) > 0:
                request.send({"token_ids": [token], "text": "", "finish_reason": None})
            elif not left:
                text = self._tokenizer.decode(request.answer, skip_special_tokens=True)
                request.send({"token_ids": [token], "text": text, "finish_reason": "length"})

    def end(self) -> None:
        pass


def load(folder: str, adapters: list[Path]) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for adapter in adapters:
        config = LoraConfig.from_pretrained(str(adapter))
        if isinstance(model, PeftModel):
            model.add_adapter(adapter.name, config)
        else:
            model = PeftModel(model, config, adapter.name)
        weights = {f"base_model.model.{k}": v for k, v in load_file(adapter / WEIGHTS).items()}
        loaded: Any = set_peft_model_state_dict(model, weights, adapter.name)
        if strays := loaded.unexpected_keys:
            sys.exit(f"PEFT has no place for {strays[0]}.")
    return model.eval()


def main() -> None:
    async def complete(request: Request) -> StreamingResponse:
        async def events() -> AsyncIterator[str]:
            while True:
                choice = await choices.get()
                yield f"data: {json.dumps({'choices': [choice]})}\n\n"
                if choice["finish_reason"]:
                    return

        choices, loop = asyncio.Queue[dict[str, Any]](), asyncio.get_running_loop()
        body = await request.json()
        waiting.put(
            QueuedRequest(
                body, lambda choice: loop.call_soon_threadsafe(choices.put_nowait, choice)
            )
        )
        return StreamingResponse(events(), media_type="text/event-stream")

    port, folder, *adapters = sys.argv[1:]
    model, tokenizer = (
        load(folder, list(map(Path, adapters))),
        AutoTokenizer.from_pretrained(folder),
    )
    waiting = SimpleQueue[QueuedRequest]()
    app = Starlette(routes=[Route("/v1/completions", complete, methods=["POST"])])
    server = uvicorn.Server(uvicorn.Config(app, HOST, int(port), log_level="warning"))
    threading.Thread(target=server.run, daemon=True).start()
    while True:  # on this thread, so that a failure ends the process and its streams
        requests = [waiting.get()]
        with suppress(Empty):
            while True:
                requests.append(waiting.get(timeout=BATCH_WAIT_S))
        StaticBatch(requests, tokenizer).run(model)


if __name__ == "__main__":
    main()
