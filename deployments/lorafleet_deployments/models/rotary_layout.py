"""Reorders the rows of query and key projections between the orders that `RotaryLayout` names."""

from typing import Any, Protocol

from numpy.typing import NDArray

from lorafleet_deployments.models.families import RotaryLayout


class HasHeads(Protocol):
    """A `Base`, or a part of one."""

    @property
    def num_heads(self) -> int: ...

    @property
    def num_kv_heads(self) -> int: ...


def interleaved_heads(path: str, base: HasHeads, layout: RotaryLayout) -> int | None:
    """Returns a module's number of heads if `layout` interleaves its rows, and otherwise None."""
    if layout != "interleaved":
        return None
    return {"q_proj": base.num_heads, "k_proj": base.num_kv_heads}.get(path.rpartition(".")[2])


def interleave(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """Reorders rows from transformers' layout to the interleaved one."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleave(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """Reorders rows from the interleaved layout to transformers'."""
    return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
