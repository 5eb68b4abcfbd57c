"""The CPU's kernels for a decode step. LLVM compiles them for the processor at hand, and needs no C compiler.

Each output is summed by one thread in a fixed order, so it depends neither on the cores nor on the step's other rows.
"""
