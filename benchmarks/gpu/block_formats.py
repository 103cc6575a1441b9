"""The block formats of real checkpoints, and random weights in any format."""

from functools import reduce
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from lorafleet_deployments.models.quantized import BlockFormat, Blocks, QuantizedWeight

# A normal distribution's quantiles, as NF4's are. Like those, they need all of float32.
_QUANTILES = torch.special.ndtri(torch.linspace(0.03, 0.97, 16)) / 2
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
REAL_FORMATS = {
    "NF4": BlockFormat(4, 64, "float32", tuple(_QUANTILES.tolist())),
    "MXFP4": BlockFormat(4, 32, "bfloat16", (*_E2M1, *(-level for level in _E2M1))),
    "Q8_0": BlockFormat(8, 32, "float16", zero_point=128),
    "Q4_0": BlockFormat(4, 32, "float16", zero_point=8),
    "Q4_1": BlockFormat(4, 32, "float16", has_offsets=True),
    "Q5_0": BlockFormat(5, 32, "float16", zero_point=16),
    "Q4_K": BlockFormat(4, 256, "float16", has_offsets=True, group=32),
    "Q5_K": BlockFormat(5, 256, "float16", has_offsets=True, group=32),
    "Q6_K": BlockFormat(6, 256, "float16", zero_point=32, group=16),
    "IQ4_XS": BlockFormat(4, 256, "float16", _NONLINEAR, group=32),
}


def random_quantized(form: BlockFormat, *shape: int) -> QuantizedWeight:
    """Return a weight whose rows have about unit length. It follows torch's seed."""
    num_rows, depth = prod(shape[:-1]), shape[-1]

    def scales(multiplied: float) -> NDArray[np.float32]:
        size = depth**-0.5 / multiplied / (74 if form.group else 1)  # a multiplier's typical size
        values = size * torch.randn(num_rows, depth // form.block)
        return np.asarray(values.to(getattr(torch, form.scale_dtype)).float().numpy())

    def multipliers() -> NDArray[np.int8]:
        return torch.randint(-128, 128, (num_rows, depth // form.group), dtype=torch.int8).numpy()

    levels = np.array(form.levels or np.arange(2**form.bits) - form.zero_point, np.float32)
    whole = Blocks(
        torch.randint(2**form.bits, (num_rows, depth), dtype=torch.uint8).numpy(),
        scales(float(np.sqrt(np.mean(levels**2)))),
        scales(2) if form.has_offsets else None,
        multipliers() if form.group else None,
        multipliers() if form.group and form.has_offsets else None,
    )

    def read(first: int, end: int) -> Blocks:
        return Blocks._make(None if part is None else part[first:end] for part in whole)

    return QuantizedWeight(form, shape, read)


def unrotated(weight: QuantizedWeight) -> torch.Tensor:
    """Return the values of a weight whose blocks of 64 were rotated, as at load."""
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6) / 8
    groups = torch.from_numpy(weight.dequantize()).reshape(-1, 64)
    return torch.mm(groups, hadamard).view(weight.shape)
