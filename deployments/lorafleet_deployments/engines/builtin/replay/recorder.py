"""Watches transformers' own code compute one token, and notes what it does.

Between its layers a model treats each token alike, so that one row stands for any number.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lorafleet_deployments.engines.builtin.kernels.operations import (
    Attend,
    Normalise,
    Product,
    Products,
    Scoring,
)
from lorafleet_deployments.engines.builtin.layers.layer import Context
from lorafleet_deployments.engines.builtin.layers.linear import Linear
from lorafleet_deployments.engines.builtin.layers.norms import Norm
from lorafleet_deployments.engines.builtin.layers.vocabulary import Embedding
from lorafleet_deployments.engines.builtin.replay.steps import (
    Amend,
    Call,
    Recording,
    Step,
    storage_of,
    tensors_of,
)
from lorafleet_deployments.engines.builtin.replay.translation import (
    UnknownOperationError,
    as_row,
    translate,
)


@torch.no_grad()  # under inference mode, torch would not break its composite operations down
def record(decoder: nn.Module, context: Context) -> Recording | None:
    """Call it within a step of one token. None if the model does what the kernels cannot."""
    ids, positions = context.ids([[0]]), context.ids([[0]])
    recorder = _Recorder(context, [ids, positions])
    with ExitStack() as stack:
        for module in decoder.modules():
            if isinstance(module, Linear | Norm) or _is_left_to_python(module):
                module.forward = partial(recorder.run_module, module, module.forward)
                stack.callback(delattr, module, "forward")
        with recorder:
            inputs = {"input_ids": ids, "position_ids": positions, "attend": recorder.attend}
            hidden = decoder(**inputs, use_cache=False).last_hidden_state
    operations = [step for step in recorder.steps if not isinstance(step, Call)]
    kinds = {(x.device, x.dtype) for step in operations for x in tensors_of(step)}
    if storage_of(hidden) in recorder.unknown or kinds - {(ids.device, context.kernels.dtype)}:
        return None
    return Recording(recorder.steps, ids[0], positions[0], hidden[0], recorder.varying)


def _is_left_to_python(module: nn.Module) -> bool:
    is_rotary = type(module).__name__.endswith("RotaryEmbedding")
    return is_rotary or isinstance(module, Embedding | nn.Embedding) or hasattr(module, "experts")


class _Recorder(TorchDispatchMode):
    """What it cannot note is unknown, and so is all that is made from that, such as masks."""

    def __init__(self, context: Context, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.varying = set(map(storage_of, inputs))
        self.unknown: set[int] = set()
        self._context = context
        self._kept: list[Tensor] = []  # so that no two have the same storage in turn
        self._is_inside = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        given = _storages([args, kwargs])
        is_view = _storages(y) <= given and not func._schema.is_mutable
        if not (self._is_inside or is_view):
            with self._making(y, given):
                self.steps += translate(func, args, kwargs or {}, y)
        return y

    def run_module(
        self, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        with self._inside():
            y = forward(*args, **kwargs)
            with self._making(y, _storages([args, kwargs])):
                if isinstance(module, Linear):
                    self._note_product(module, as_row(args[0], -1), as_row(y, -1))
                elif isinstance(module, Norm):
                    self._note_norm(module, args[0], y)
                else:
                    self.steps.append(_call(forward, args, kwargs, y))
        return y

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, layer: int
    ) -> Tensor:
        with self._inside():
            y = self._context.attend(query, key, value, scoring, layer)
            with self._making(y, _storages([query, key, value])):
                q, k, v, output = (as_row(x, -1).view(x.shape) for x in (query, key, value, y))
                self.steps.append(Attend(q, k, v, output, scoring, self._context.caches[layer]))
        return y

    def _note_product(self, site: Linear, x: Tensor, y: Tensor) -> None:
        """Beside the last products, if they have the same input."""
        last = next((each for each in reversed(self.steps) if isinstance(each, Products)), None)
        if not (last and last.x.is_set_to(x)):
            self.steps.append(last := Products(x, []))
        last.products.append(Product(y, site.weight, site.number, site.bias))
        self.steps.append(Amend(site, x, y))

    def _note_norm(self, site: Norm, x: Tensor, y: Tensor) -> None:
        x, y = (as_row(each, -1, len(site.weight)) for each in (x, y))
        self.steps.append(Normalise(x, y, site.weight, site.bias, site.epsilon, site.is_centred))
        self.steps.append(Amend(site, x, y))

    @contextmanager
    def _making(self, outputs: Any, given: set[int]) -> Iterator[None]:
        self._kept += _tensors(outputs)
        made, is_known = _storages(outputs), False
        with suppress(UnknownOperationError):
            yield
            is_known = not given & self.unknown
        self.varying |= made
        self.unknown |= set() if is_known else made

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False


def _call(forward: Callable[..., Any], args: Any, kwargs: Any, y: Any) -> Call:
    leaves, structure = tree_flatten((args, kwargs))
    if any(tensor.shape[:2] != (1, 1) for tensor in _tensors([leaves, y])):
        raise UnknownOperationError

    def function(*inputs: Tensor) -> Any:
        given = iter(inputs)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        new_args, new_kwargs = tree_unflatten(filled, structure)
        return forward(*new_args, **new_kwargs)

    return Call(function, [x[0] for x in _tensors(leaves)], [x[0] for x in _tensors(y)])


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _storages(nested: Any) -> set[int]:
    return {storage_of(tensor) for tensor in _tensors(nested) if tensor.numel()}
