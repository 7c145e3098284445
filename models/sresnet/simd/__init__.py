"""The S-ResNet on the kernels of `engines.simd`, and on one of its own. Lanes past the end of a batch hold zeros."""
