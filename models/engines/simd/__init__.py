"""Numba kernels for a CPU, in which each SIMD lane holds one sample of the batch.

Maps are float32 [blocks, height, width, channels, LANES]. Every channel count and image size therefore fills the
lanes, and neither batch norm nor Winograd's transforms need any shuffling.
"""


def obstacle() -> str | None:
    """Why the kernels cannot run on this machine."""
    try:
        import numba
    except ImportError as error:  # such as for a NumPy newer than it knows
        return f"Numba cannot be imported: {error}"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None
