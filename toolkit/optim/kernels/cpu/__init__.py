"""Numba kernels. Each rule's module has `apply`, and `measure` if the rule needs sums first.

Both work on one chunk and take the same arguments: pointers to the weights, gradients,
compensation and two states; the chunk's length; the tensor's scalars; and three results.
`measure` writes its chunk's two sums there. `apply` reads the tensor's, and writes its ratio.
"""
