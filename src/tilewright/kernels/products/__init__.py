"""Matrix products, and the convolutions that run as such.

plan     instruction, number format, panel width, blocks     `tilewright.plans`
source   yields a block of A, or a panel of B                `sources`, `patches`, `winograd`
driver   walks the blocks, and has each multiplied           `driver`, `multiply`, `microkernel`
sink     the epilogue, on a finished block                   `kernels.sinks`

`matmul` and `winograd` put those together.
"""
