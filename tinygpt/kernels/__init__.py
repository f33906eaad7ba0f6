"""CPU kernels, written in Python and compiled by LLVM on first use.

`simd` is the kernel language and `functions` its math library. `jit` compiles a kernel, `thread_pool` runs it, and
`self_check` compares its results with torch's. `training` and `decoding` are built on these five modules.
"""
