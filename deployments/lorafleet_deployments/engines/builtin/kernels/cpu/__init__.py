"""Float32 kernels for a CPU, compiled by Numba for the host's own vector width.

`backend` turns operations into instructions for a `team` of threads. The instructions call the
tasks of `linear`, `experts`, `attention`, `state` and `rowwise`. The first three share the inner
loop in `matmul`, which has a decoder for each of the weights' `formats`, written with `simd`.
`packing` lays a base's weights out for it, and `adapters` an adapter's. A pool that is quantized at
load gets its weights from the `quantizer`, and its activations from `rounding`.

Editing any file here makes `compiler` build them again.
"""
