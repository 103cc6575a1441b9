"""The quantized weights that every device's kernels are tried on."""

from benchmarks.gpu.block_formats import REAL_FORMATS, random_quantized
from lorafleet_deployments.models.quantized import BlockFormat

FORMATS = REAL_FORMATS | {  # and the rest of what a `BlockFormat` can say
    "Q2_K": BlockFormat(2, 256, "float16", has_offsets=True, group=16),
    "Q3_K": BlockFormat(3, 256, "float16", zero_point=4, group=16),
    "7 bits": BlockFormat(7, 96, "bfloat16", zero_point=5, has_offsets=True),
    "8 bits in groups": BlockFormat(8, 128, "float32", has_offsets=True, group=32),
}


def random_weight(name, *shape):
    """Return [out, in] or [experts, out, in] in that format, with `in` rounded up to whole blocks.

    Its rows have about unit length, and it follows torch's seed.
    """
    form = FORMATS[name]
    return random_quantized(form, *shape[:-1], shape[-1] + -shape[-1] % form.block)
