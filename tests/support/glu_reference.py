"""The gated activations, in NumPy alone and in float64."""

import math

import numpy as np

GPT_OSS = {"alpha": 1.702, "limit": 7, "up_shift": 1, "interleaved": True}
KINDS = ["silu", "gelu", "gelu_tanh", "relu"]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def activation(gate, kind="silu", alpha=1):
    """The value, the slope, and the exponent whose rounding both of them feel."""
    if kind == "relu":
        return np.maximum(gate, 0), 1.0 * (gate > 0), 0 * gate
    near = np.clip(gate, -1e4, 1e4)  # beyond this only the factor in front changes
    if kind == "gelu":
        below = np.vectorize(math.erfc, otypes=[float])(-near / math.sqrt(2)) / 2
        slope = below + near * np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi)
        return gate * below, slope, near**2
    if kind == "silu":
        z, dz = float(np.float32(alpha)) * near, float(np.float32(alpha))
    else:
        factor = math.sqrt(8 / math.pi)
        z, dz = factor * (near + 0.044715 * near**3), factor * (1 + 3 * 0.044715 * near**2)
    return gate * sigmoid(z), sigmoid(z) * (1 + near * sigmoid(-z) * dz), abs(z)


def split(x, interleaved=False):
    return (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)


def glu(x, kind="silu", alpha=1, limit=np.inf, up_shift=0, interleaved=False):
    """The output, and its derivatives by the gate and by up."""
    gate, up = split(x, interleaved)
    value, slope, _ = activation(np.minimum(gate, limit), kind, alpha)
    factor = np.clip(up, -limit, limit) + up_shift
    return value * factor, slope * factor * (gate <= limit), value * (abs(up) <= limit)
