"""For Hypothesis's state machines: an event loop that runs only as far as a rule lets it."""

import asyncio

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

ALL = 10_000
TURNS = st.sampled_from([ALL, ALL, ALL, 0, 1, 2, 3])  # a few, so that the next rule lands mid-way
PICKS = st.integers(0, 11)


def repeatable(examples, steps):
    return settings(
        max_examples=examples,
        stateful_step_count=steps,
        derandomize=True,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class SteppedLoop(asyncio.SelectorEventLoop):
    """Slow work waits at a gate, until a rule opens it."""

    def __init__(self):
        super().__init__()
        self.errors = []  # that nobody awaited
        self.set_exception_handler(lambda loop, context: self.errors.append(context))
        self._gates = {}

    @property
    def gates(self):
        return [gate for gate in self._gates if not gate.done()]

    @property
    def is_still(self):
        return not self._ready

    def gate(self, failure=None):
        """`failure` is what it raises, if it is told to fail."""
        gate = self.create_future()
        self._gates[gate] = failure
        return gate

    def open(self, gate, fails=False):
        if (failure := self._gates.pop(gate)) and fails:
            gate.set_exception(failure)
        else:
            gate.set_result(None)

    def turn(self, turns=ALL):
        for _ in range(turns):
            if self.is_still:
                break
            self.stop()
            self.run_forever()

    def open_all(self):
        """Newest first, which is the order that code least expects."""
        self.turn()
        while gates := self.gates:
            self.open(gates[-1])
            self.turn()

    async def run_in_executor(self, executor, function, *args):
        await self.gate()
        return function(*args)
