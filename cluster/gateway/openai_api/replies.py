"""Answers and errors, in OpenAI's shapes."""

import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from cluster.gateway.openai_api.bodies import Body, ChatBody
from lorafleet.errors import LorafleetError
from lorafleet.v1 import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error"}


class Replies:
    """Writes one request's reply, whole or as chunks."""

    def __init__(self, body: Body, prompt_ids: Sequence[int]) -> None:
        self._body = body
        self._is_chat = isinstance(body, ChatBody)
        self._prompt_ids = prompt_ids
        self._created = int(time.time())
        self._is_first = True
        self._text_offset = 0

    def whole(self, answer: pb.Generation) -> Json:
        return self.chunk(answer) | {"usage": _usage(answer)}

    def chunk(self, part: pb.Generation) -> Json:
        choice = self._chat_choice(part) if self._is_chat else self._completion_choice(part)
        choice |= {"index": 0, "finish_reason": FINISH_REASONS.get(part.finish_reason)}
        reply = self._envelope(part) | {"choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = list(part.token_ids)
            if self._is_first:
                (reply if self._is_chat else choice)["prompt_token_ids"] = self._prompt_ids
        if part.served.HasField("route"):
            reply["route"] = MessageToDict(
                part.served.route,
                preserving_proto_field_name=True,
                always_print_fields_with_no_presence=True,
            )
        self._is_first = False
        return reply

    def usage_chunk(self, last: pb.Generation) -> Json:
        return self._envelope(last) | {"choices": [], "usage": _usage(last)}

    def _envelope(self, part: pb.Generation) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + (".chunk" if self._body.stream else "")
        return {
            "id": f"{prefix}-{part.request_id}",
            "object": kind,
            "created": self._created,
            "model": part.model,
        } | ({"quantization": part.served.quantization} if part.served.quantization else {})

    def _chat_choice(self, part: pb.Generation) -> Json:
        message = ({"role": "assistant"} if self._is_first else {}) | {"content": part.text}
        content = [
            _token(token) | {"top_logprobs": [_token(other) for other in token.top]}
            for token in part.logprobs
        ]
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": content} if content else None,
        }

    def _completion_choice(self, part: pb.Generation) -> Json:
        offsets = []
        for token in part.logprobs:
            offsets.append(self._text_offset)
            self._text_offset += len(token.text)
        logprobs = {
            "tokens": [token.text for token in part.logprobs],
            "token_logprobs": [token.logprob for token in part.logprobs],
            # Reversed, so that the likeliest wins where two tokens are spelt alike.
            "top_logprobs": [
                {t.text: t.logprob for t in token.top[::-1]} for token in part.logprobs
            ],
            "text_offset": offsets,
        }
        return {"text": part.text, "logprobs": logprobs if offsets else None}


def error_reply(error: LorafleetError) -> Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": ERROR_TYPES.get(error.http_status, kind),
            "param": None,
            "code": error.reason.lower(),
        }
    }


def _usage(last: pb.Generation) -> Json:
    return {
        "prompt_tokens": last.usage.prompt_tokens,
        "completion_tokens": last.usage.output_tokens,
        "total_tokens": last.usage.prompt_tokens + last.usage.output_tokens,
    }


def _token(token: pb.TokenLogprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
