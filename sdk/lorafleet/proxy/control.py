"""The routes by which a trainer loads adapters, pauses, and learns what server it has."""

import asyncio

from aiohttp import web

from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.proxy.guard import error_response, read_json, required_text
from lorafleet.proxy.policies import Policies
from lorafleet.types import LogprobsMode

VLLM_VERSION = "0.35.0"  # whose protocol this is
PREFIXES = ("/v1", "", "/skyrl/v1")  # of the loading routes: vLLM's, prime-rl's and SkyRL's
# Caches go by an adapter's digest, and the fleet uses none of the trainer's memory.
NEEDLESS = ("/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache", "/sleep", "/wake_up")
FULL_WEIGHT_SYNC = (
    "/get_world_size",  # trainers ask this first, before they block in NCCL's rendezvous
    "/init_weight_transfer_engine",
    "/init_communicator",
    "/init_broadcaster",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/collective_rpc",
    "/art/set_served_model_name",
)
ONLY_ADAPTERS = (
    "The trainer is syncing full weights, but a fleet shares its base and takes only LoRA "
    "adapters. In TRL, give the trainer a peft_config of plain LoRA, with no modules_to_save, DoRA "
    "or bias. In ART, set rollout_weights_mode to 'lora'. In prime-rl, train LoRA with the "
    "filesystem's weight broadcast. In SkyRL, train LoRA with merge_lora=false."
)


class ControlRoutes:
    def __init__(
        self,
        policies: Policies,
        resumed: asyncio.Event,
        logprobs_mode: LogprobsMode,
        returns_masks: bool,
    ) -> None:
        self._policies = policies
        self._resumed = resumed
        self._logprobs_mode = logprobs_mode
        self._returns_masks = returns_masks

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(f"{prefix}/load_lora_adapter", self.load) for prefix in PREFIXES),
            *(web.post(f"{prefix}/unload_lora_adapter", self.unload) for prefix in PREFIXES),
            web.get("/v1/models", self.models),
            web.get("/server_info", self.server_info),
            web.get("/version", self.version),
            web.get("/health", self.health),
            web.post("/pause", self.pause),
            web.post("/resume", self.resume),
            web.get("/is_paused", self.is_paused),
            *(web.post(path, self.succeed) for path in NEEDLESS),
            *(web.route("*", path, self.refuse_full_weights) for path in FULL_WEIGHT_SYNC),
        ]

    async def load(self, request: web.Request) -> web.Response:
        body = await read_json(request)
        name = required_text(body, "lora_name")
        await self._policies.load(name, required_text(body, "lora_path"))
        return web.Response(text=f"Success: LoRA adapter {name!r} added successfully.")

    async def unload(self, request: web.Request) -> web.Response:
        name = required_text(await read_json(request), "lora_name")
        if name not in self._policies:  # returned, not raised and printed: TRL does it every step
            return error_response(NotFoundError(f"No adapter is loaded as {name!r:.200}."))
        self._policies.unload(name)
        return web.Response(text=f"Success: LoRA adapter {name!r} removed successfully.")

    async def models(self, request: web.Request) -> web.Response:
        """Lists the base first, where TRL looks for it."""
        base, pools = self._policies.run.model, (await self._policies.base()).pools
        context = max(pool.context_length for pool in pools)
        common = {"object": "model", "created": 0, "owned_by": "lorafleet"}
        data = [
            common | {"id": base, "parent": None, "max_model_len": context or None},
            *(common | {"id": n, "parent": base, "max_model_len": None} for n in self._policies),
        ]
        return web.json_response({"object": "list", "data": data})

    async def server_info(self, request: web.Request) -> web.Response:
        """Gives the parts of vLLM's configuration that trainers read."""
        run, pools = self._policies.run, (await self._policies.base()).pools
        pool = max(pools, key=lambda pool: (not pool.has_fixed_set, pool.max_rank))
        config = {
            "model_config": {
                "model": run.model,
                "dtype": f"torch.{pool.dtype}",
                "max_model_len": pool.context_length or None,
                "logprobs_mode": self._logprobs_mode,
                "return_sampling_mask": self._returns_masks,
                # With either of these two otherwise, TRL would stop short of FULL_WEIGHT_SYNC's
                # error, and tell its user to restart vLLM.
                "quantization": None,
            },
            "weight_transfer_config": {},
            "lora_config": {"max_lora_rank": pool.max_rank, "max_loras": run.keep},
            "parallel_config": {"data_parallel_size": 1},  # one load reaches every replica
        }
        return web.json_response({"vllm_config": config})

    async def version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": VLLM_VERSION})

    async def health(self, request: web.Request) -> web.Response:
        await self._policies.base()
        return web.Response()

    async def pause(self, request: web.Request) -> web.Response:
        """Holds back new requests whose weights may change. Running ones keep their version."""
        self._resumed.clear()
        return web.json_response({"status": "paused"})

    async def resume(self, request: web.Request) -> web.Response:
        self._resumed.set()
        return web.json_response({"status": "resumed"})

    async def is_paused(self, request: web.Request) -> web.Response:
        return web.json_response({"is_paused": not self._resumed.is_set()})

    async def succeed(self, request: web.Request) -> web.Response:
        return web.json_response({"success": True})

    async def refuse_full_weights(self, request: web.Request) -> web.Response:
        raise InvalidRequestError(ONLY_ADAPTERS)
