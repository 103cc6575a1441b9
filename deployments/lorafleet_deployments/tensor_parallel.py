"""Which numbers of devices a model can be split over."""

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.settings import Pool
from lorafleet_store.records import Base


def possible_sizes(num_heads: int, num_kv_heads: int) -> list[int]:
    """Ranks share out the heads evenly. They share out the KV heads, or copy each evenly."""
    return [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]


def check_size(pool: Pool, base: Base) -> None:
    sizes = possible_sizes(base.num_heads, base.num_kv_heads)
    if pool.tensor_parallel not in sizes:
        raise ConfigurationError(
            f"Pool {pool.name} has `tensor_parallel: {pool.tensor_parallel}`, which does not "
            f"divide the {base.num_heads} attention heads and {base.num_kv_heads} KV heads of "
            f"{base.id}. Use one of: {', '.join(map(str, sizes))}."
        )
