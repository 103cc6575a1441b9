"""Float32 kernels for a CPU, compiled by Numba for the host's own vector width.

`backend` turns operations into instructions for a `team` of threads. The instructions call the
tasks of `linear`, `experts`, `attention`, `state` and `rowwise`. The first three share the inner
loop in `matmul`, which reads weights as `packing` lays them out. Editing any file here makes
`compiler` build them again.
"""
