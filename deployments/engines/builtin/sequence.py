"""A request's progress through the engine."""

from deployments.engines.contract import FinishReason, Request


class Sequence:
    """Once submitted, it belongs to the engine's thread."""

    def __init__(self, request: Request, adapter: object | None = None) -> None:
        self.request = request
        self.adapter = adapter  # held here, so that unloading never frees what a step is reading
        self.tokens = [*request.prompt, *request.generated]
        self.num_cached = 0  # tokens whose keys and values are in `pages`
        self.pages: list[int] = []

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_cached

    def append(self, token_id: int) -> FinishReason | None:
        self.tokens.append(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        if len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            return "length"
        return None
