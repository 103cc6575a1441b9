"""Triton kernels for NVIDIA GPUs. With TRITON_INTERPRET=1 they run on a CPU, very slowly."""
