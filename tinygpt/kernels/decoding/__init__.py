"""CPU kernels for decoding.

`tracing` records a model's forward pass as the nodes of a `graph`, and `quantization` converts its matrices to int8.
`interpreter` compiles each node's kernel from `operations` and runs them all in one native call per step.
"""
