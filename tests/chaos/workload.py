"""Tenants that call their adapters and change them, through the SDK and with no retries."""

import asyncio
import random
from contextlib import aclosing, asynccontextmanager, contextmanager
from time import monotonic

import lorafleet
from tests.chaos.history import Call, Write

TENANTS = [f"tenant-{number}" for number in range(6)]
LIMITED = TENANTS[::2]  # their quotas are counted, but are too large to be reached
QUOTAS = {"requests_per_minute": 10**6, "tokens_per_minute": 10**8, "concurrent_requests": 200}
WRITERS = TENANTS[:2]  # these have a `moving` adapter beside their `steady` one
LEAVERS = TENANTS[1:4]  # a cancel leaves the bill in doubt, so the others make none
KEPT = TENANTS[4:]  # the others' adapters are all deleted in the end
NUM_CALLERS = 18
TIMEOUT_S = 120  # a call that takes this long has hung


class Workload:
    def __init__(self, fleet, history, cases, adapters, rng):
        self._fleet = fleet
        self._history = history
        self._cases = cases
        self._adapters = adapters
        self._rng = rng
        self._keys = {}
        self._promotable = {tenant: {} for tenant in WRITERS}  # number -> weights
        self._is_over = False

    async def set_up(self):
        async with self._fleet.client(lorafleet.AsyncClient) as operator:
            for tenant in TENANTS:
                await operator.tenant(tenant).create(quotas=QUOTAS if tenant in LIMITED else None)
                self._keys[tenant] = (await operator.tenant(tenant).create_key()).secret
        names = [(tenant, "steady") for tenant in TENANTS] + [(t, "moving") for t in WRITERS]
        count = len(self._adapters)
        await asyncio.gather(*(self.write(*n, "push", i % count) for i, n in enumerate(names)))

    @asynccontextmanager
    async def running(self, tenants=TENANTS):
        """What is under way at the end is left to finish."""
        loops = [(self._keep_calling, tenant) for tenant in tenants * (NUM_CALLERS // len(tenants))]
        loops += [(self._keep_writing, tenant) for tenant in WRITERS]
        self._is_over = False
        async with asyncio.TaskGroup() as group:
            for loop, tenant in loops:
                group.create_task(loop(tenant, random.Random(self._rng.random())))
            yield
            self._is_over = True

    async def write(self, tenant, name, verb, weights=None, number=0):
        write = Write(tenant=tenant, name=name, began=monotonic(), verb=verb, weights=weights)
        write.number = number
        async with self._client(tenant) as client:
            model = client.model(name)
            with self._recording(write):
                if verb == "delete":
                    await model.delete()
                elif verb == "promote":
                    await model.promote(number)
                else:
                    version = await model.push(self._adapters[weights], promote=verb == "push")
                    write.number, write.digest = version.number, version.digest
        return write

    async def _keep_writing(self, tenant, rng):
        known = self._promotable[tenant]
        while not self._is_over:
            verbs = ["push", "stage", "promote", "promote", "delete"] if known else ["push"]
            verb, number, weights = rng.choice(verbs), 0, rng.randrange(len(self._adapters))
            if verb == "promote":
                number, weights = rng.choice(list(known.items()))
            write = await self.write(tenant, "moving", verb, weights, number)
            if verb == "delete":
                known.clear()
            elif not write.error:
                known[write.number] = weights
            await asyncio.sleep(rng.uniform(0.5, 2))

    async def _keep_calling(self, tenant, rng):
        names = ["steady", "moving"] if tenant in WRITERS else ["steady"]
        while not self._is_over:
            async with self._client(tenant) as client:  # each connection draws a gateway anew
                for _ in range(rng.randint(1, 3)):
                    if not self._is_over:
                        await self._call(client, tenant, rng.choice(names), rng)

    async def _call(self, client, tenant, name, rng):
        case, is_streamed = rng.choice(list(self._cases)), rng.random() < 0.8
        call = Call(tenant=tenant, name=name, began=monotonic(), case=case, is_streamed=is_streamed)
        if tenant in LEAVERS and rng.random() < 0.3:
            call.patience_s = rng.expovariate(2)
        model, arguments = client.model(name), self._cases[case] | {"explain": True}
        with self._recording(call):
            try:
                async with asyncio.timeout(call.patience_s):
                    if is_streamed:
                        async with aclosing(model.stream_complete(**arguments)) as parts:
                            async for part in parts:
                                _note(call, part)
                    else:
                        _note(call, await model.complete(**arguments))
            except TimeoutError:
                call.is_cancelled = True
        if call.error:
            await asyncio.sleep(0.3)

    @contextmanager
    def _recording(self, operation):
        self._history.add(operation)
        try:
            yield
        except lorafleet.LorafleetError as error:
            operation.error, operation.message = type(error).__name__, str(error)
        operation.ended = monotonic()

    def _client(self, tenant):
        options = {"api_key": self._keys[tenant], "timeout": TIMEOUT_S, "max_retries": 0}
        return self._fleet.client(lorafleet.AsyncClient, **options)


def _note(call, part):
    served = part.served
    if served.route:
        call.gateway = served.route.gateway
    if call.replicas[-1:] != [served.replica]:
        call.replicas.append(served.replica)
    if not call.number:
        call.number, call.digest = int(part.model.partition("@")[2]), served.digest
    call.token_ids += part.token_ids
    call.text += part.text
    call.finish_reason = part.finish_reason or ""
    if part.usage:
        call.usage = [part.usage.prompt_tokens, part.usage.output_tokens]
