"""The S-ResNet on a CPU: Numba kernels in which each SIMD lane holds one sample of the batch.

Maps are float32 [blocks, height, width, channels, LANES]. Every channel count and image size therefore fills the
lanes, and batch norm, maxout and the masks need no shuffling. Lanes past the end of a batch hold zeros.
"""
