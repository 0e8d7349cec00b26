"""Quantised weights in NumPy: what they mean, the stored form, and checkpoints' tensors."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support.reference import cast


def pack(values, bits, axis):
    """Puts runs of 32 / bits values along `axis` into int32 words, from the low bits up."""
    values = np.moveaxis(values, axis, -1).astype(np.uint32)
    per_word = 32 // bits
    words = np.zeros((*values.shape[:-1], values.shape[-1] // per_word), np.uint32)
    for position in range(per_word):
        words |= values[..., position::per_word] << np.uint32(position * bits)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis)).view(np.int32)


@dataclass
class Quantized:
    bits: int
    group_size: int
    values: np.ndarray  # [E, K, M] uint8
    scales: np.ndarray  # [E, ceil(K / group_size), M] float32
    zeros: np.ndarray  # as scales, uint8

    @classmethod
    def random(cls, rng, experts, inner, columns, bits, group_size):
        """Weights of about [-1, 1], with every value and zero point, and some negative scales."""
        groups = (experts, -(-inner // group_size), columns)
        scales = rng.uniform(0.5, 1.5, groups) * rng.choice([1, 1, 1, -1], groups) / 2**bits
        values = rng.integers(0, 2**bits, (experts, inner, columns), np.uint8)
        zeros = rng.integers(0, 2**bits, groups, np.uint8)
        return cls(bits, group_size, values, scales.astype(np.float32), zeros)

    @property
    def words(self):
        return pack(self.values, self.bits, axis=1)

    @np.errstate(over="ignore")
    def dequantize(self, dtype="float64"):
        """float64 is exact. The other dtypes round the float32 product."""
        wide = np.float64 if dtype == "float64" else np.float32
        group = np.arange(self.values.shape[1]) // self.group_size
        zeros, scales = self.zeros[:, group], self.scales[:, group]
        return cast((self.values.astype(wide) - zeros) * scales.astype(wide), dtype)

    def gptq(self, checkpoint_format):
        """qweight, qzeros and scales, each with a leading expert dimension, as GPTQModel has."""
        ones = pack(np.ones(32 // self.bits), self.bits, axis=0)
        shift = {"gptq": 1, "gptq_v2": 0}[checkpoint_format]
        return self.words, pack(self.zeros, self.bits, axis=2) - shift * ones, self.scales

    def awq(self):
        """qweight, qzeros and scales."""
        order = np.arange(self.values.shape[2]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        qweight, qzeros = (pack(a[..., order], 4, axis=2) for a in (self.values, self.zeros))
        return qweight, qzeros, self.scales

    def compressed_tensors(self):
        """weight_packed, weight_scale and weight_zero_point."""
        padding = [(0, 0), (0, 0), (0, -self.zeros.shape[2] % (32 // self.bits))]
        zeros = pack(np.pad(self.zeros, padding), self.bits, axis=2)
        return tuple(array.transpose(0, 2, 1).copy() for array in (self.words, self.scales, zeros))


def random_fp8(rng, experts, inner, columns, block=(128, 128)):
    """weight and weight_scale_inv as a checkpoint has them, and the [E, K, M] that they mean."""
    codes = rng.integers(0, 0x7F, (experts, columns, inner), np.uint8)
    codes |= rng.integers(0, 2, codes.shape, np.uint8) << 7
    weight = codes.view(ml_dtypes.float8_e4m3fn)
    blocks = (experts, -(-columns // block[0]), -(-inner // block[1]))
    scales = (rng.uniform(0.5, 1.5, blocks) / 448).astype(np.float32)
    factors = scales.repeat(block[0], 1).repeat(block[1], 2)[:, :columns, :inner]
    return weight, scales, (weight.astype(np.float64) * factors).transpose(0, 2, 1)


def random_mxfp4(rng, experts, inner, columns):
    """blocks and scales as a checkpoint has them, and the [E, K, M] that they mean."""
    codes = rng.integers(0, 16, (experts, columns, inner // 32, 32), np.uint8)
    scales = rng.integers(120, 126, codes.shape[:3], np.uint8)
    values = np.float64([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    values = (values * 2.0 ** (scales[..., None] - 127.0)).reshape(experts, columns, inner)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales, values.transpose(0, 2, 1)
