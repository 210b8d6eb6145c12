"""What `auto` does with a user's function.

signature, stages    read it as tensors that are each written once
inline               write the short ones out
factors, matmul      find the products
packed               find the operands that are worth decoding in registers
heads, columns       take products apart, or pair their columns, as their readers do
groups, chains       divide the stages among kernels
partition            do all that, and place what passes between kernels
kernels, assembly    write each kernel, and join them
"""
