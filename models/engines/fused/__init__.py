"""Triton kernels that run one layer of all K members in one launch.

Maps are [K, B, H, W, channels], contiguous, with the channels padded with zeros to a power of two, C. A convolution
gives `pieces * C` channels, one piece after the other. The last axis of every grid is the slot: a program returns at
once if `live` says that its slot is empty, and never touches another slot's memory. A slot's offset is int64, and
offsets within it are int32.
"""
