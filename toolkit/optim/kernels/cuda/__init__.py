"""Triton kernels. Each rule's module has `apply`, and `measure` if the rule needs sums first.

Both map one block of float32 values to new ones, and touch no tensor themselves. They take the
weights, gradients and two states, and pointers to the tensor's scalars and results. They return
those four blocks, and two more values: `measure` the blocks whose squares are summed, `apply` the
ratio (twice). `MEASURE_WRITES` and `APPLY_WRITES` say which of the four are stored. Loads that
nothing uses are compiled away.
"""
