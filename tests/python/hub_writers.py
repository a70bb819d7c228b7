"""Writing the Hub's quantized checkpoints in NumPy, from their descriptions and not through us.

Each function rounds one float matrix crudely, and gives its tensors and the values they stand for.
"""

import json

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

E4M3 = ml_dtypes.float8_e4m3fn
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def words(codes, bits, straddle=True):
    """Each row as a little-endian stream in int32s."""
    stream = np.unpackbits(
        codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little"
    )
    stream, used = stream.reshape(len(codes), -1), 32 if straddle else 32 // bits * bits
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % used))).reshape(len(codes), -1, used)
    stream = np.pad(stream, ((0, 0), (0, 0), (0, 32 - used)))
    return np.packbits(stream, axis=-1, bitorder="little").view(np.int32)[..., 0]


def _integers(w, bits, size, symmetric, order=None):
    """Codes, scales, zero points and each column's group. A quarter of the rows has one sign."""
    size = w.shape[1] if size < 0 else size
    groups = (np.arange(w.shape[1]) if order is None else order) // size
    w, top = np.where(np.arange(len(w))[:, None] % 4 == 1, np.abs(w), w), 2**bits - 1
    parts = [w[:, groups == g] for g in range(groups.max() + 1)]
    low, high = (np.stack([f(part, 1) for part in parts], 1) for f in (np.min, np.max))
    low, high = (
        (-np.maximum(-low, high), np.maximum(-low, high))
        if symmetric
        else (low.clip(max=0), high.clip(0))
    )
    scales = ((high - low) / top).astype(np.float16)
    zeros = (
        np.full(low.shape, 2 ** (bits - 1))
        if symmetric
        else np.rint(-low / scales).clip(0, top).astype(int)
    )
    codes = (np.rint(w / scales[:, groups]) + zeros[:, groups]).clip(0, top).astype(int)
    values = (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]
    return codes, scales, zeros, groups.astype(np.int32), values


def gptq(w, bits=4, group_size=32, sym=False, order=None, version=1):
    codes, scales, zeros, groups, values = _integers(w, bits, group_size, sym, order)
    stored = words((zeros.T - 1) % 8 if version == 1 and bits == 3 else zeros.T, bits)
    if version == 1 and bits != 3:
        stored = (stored.view(np.uint32) - np.uint32(0xFFFFFFFF // (2**bits - 1))).view(np.int32)
    tensors = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T}
    return tensors | {"g_idx": groups}, values


def awq(w, group_size=32):
    codes, scales, zeros, _, values = _integers(w, 4, group_size, False)

    def packed(rows):
        return words(
            rows.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(rows.shape[1], -1), 4
        )

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values


def packed_integers(w, bits=4, group_size=32, symmetric=True, order=None, straddle=True):
    codes, scales, zeros, groups, values = _integers(w, bits, group_size, symmetric, order)
    tensors = {"weight_packed": words(codes, bits, straddle), "weight_scale": scales}
    tensors["weight_shape"] = np.array(w.shape)
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits, straddle).T
    return tensors | ({} if order is None else {"weight_g_idx": groups}), values


def byte_integers(w, bits=8, group_size=-1):
    codes, scales, zeros, _, values = _integers(w, bits, group_size, False)
    signed = ((each - 2 ** (bits - 1)).astype(np.int8) for each in (codes, zeros))
    return dict(zip(("weight", "weight_zero_point"), signed, strict=True)) | {
        "weight_scale": scales
    }, values


def fp8(w, block=None, scale_name="weight_scale_inv", powers=False):
    rows, columns = block or w.shape[-2:]
    starts = [
        np.arange(0, length, step)
        for length, step in zip(w.shape[-2:], (rows, columns), strict=True)
    ]
    scales = np.maximum.reduceat(np.maximum.reduceat(np.abs(w), starts[0], -2), starts[1], -1) / 448
    scales = np.exp2(np.ceil(np.log2(scales))) if powers else scales
    spread = scales.repeat(rows, -2).repeat(columns, -1)[..., : w.shape[-2], : w.shape[-1]]
    codes = (w / spread).astype(E4M3)
    stored = (
        (np.log2(scales) + 127).astype(np.uint8)
        if powers
        else scales
        if block
        else scales.reshape(1)
    )
    return {"weight": codes, scale_name: stored}, codes.astype(np.float32) * spread


def four_bit_floats(w, nvidia):
    size, overall = (16, np.float32(2688) / np.abs(w).max()) if nvidia else (32, np.float32(1))
    peaks = np.abs(w).reshape(len(w), -1, size).max(-1) / 6 * overall
    stored = peaks.astype(E4M3) if nvidia else (np.ceil(np.log2(peaks)) + 127).astype(np.uint8)
    scales = (stored.astype(np.float32) if nvidia else np.exp2(stored - np.float32(127))) / overall
    scales = scales.repeat(size, 1)
    nearest = np.abs(np.abs(w / scales)[..., None] - _E2M1).argmin(-1)
    codes = (nearest + 8 * (w < 0)).astype(np.uint8)
    tensors = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": stored}
    extra = {
        "weight_global_scale": overall.reshape(1),
        "input_global_scale": np.ones(1, np.float32),
    }
    return tensors | (extra if nvidia else {}), np.copysign(_E2M1[nearest], w) * scales


def write(source, folder, settings, rounding, extra=None):
    """`rounding(module, matrix)` is for each projection. Gives a float model of those values."""
    tensors, floats = {}, load_file(source / "model.safetensors")
    for name, w in list(floats.items()):
        module = name.removesuffix(".weight")
        is_projection = w.ndim == 2 and any(part in name for part in (".layers.", ".h."))
        own = rounding(module, w) if is_projection and not module.endswith(".gate") else None
        if own is None:
            tensors[name] = w
        else:
            tensors |= {f"{module}.{part}": tensor for part, tensor in own[0].items()}
            floats[name] = own[1].astype(np.float32)
    config = json.loads((source / "config.json").read_text())
    for each, content, own in (
        (folder, tensors | (extra or {}), {"quantization_config": settings}),
        (folder / "decoded", floats, {}),
    ):
        each.mkdir(parents=True)
        contiguous = {name: np.require(t, requirements="C") for name, t in content.items()}
        save_file(contiguous, each / "model.safetensors", {"format": "pt"})
        (each / "config.json").write_text(json.dumps(config | own))
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "decoded", dtype=torch.float32
    )
