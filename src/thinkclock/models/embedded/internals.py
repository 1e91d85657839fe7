"""Every use of an interface that torch or transformers does not promise to keep.

They only buy speed. Where one is missing or has changed, the network does without it: it runs one
sequence at a time, or keeps torch's own linear layers.
"""

import math
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor

_PLAIN_ATTENTION = "eager"
"""The documented name of the attention that every network has."""
_PACKING_TOLERANCE = 3e-2
"""The relative error allowed to a packed layer. Rounding to int8 gives about a third of it."""
_LARGEST_INT8 = 127
_UINT8_ZERO = 128
_ROTATED_TOGETHER = 64
"""The Hadamard block size. A larger one spreads outliers further, but costs over 5% of the time."""
_USUAL_ROWS = 32
"""The batch size that oneDNN is told to lay out the packed weights for."""


def attention_in_use(model: Any) -> str:
    """The name under which `set_attn_implementation` restores a network's present attention."""
    name = getattr(model.config, "_attn_implementation", None)
    if isinstance(name, str):
        return name
    return _PLAIN_ATTENTION


def layer_index(attention_module: Any) -> int:
    """Which layer an attention module belongs to.

    If this fails, so does the network's trial of batched attention, which is then not used.
    """
    return int(attention_module.layer_idx)


def pack_weights(model: torch.nn.Module, precision: str) -> bool:
    """Hold a CPU network's linear weights as "float16" or "int8". Returns whether torch could.

    One stream on a CPU is bound by reading the weights, so half the bytes take about half the
    time. Many streams are bound by the arithmetic, which only int8 makes quicker.
    """
    packed_type = _Int8Linear if precision == "int8" else _Float16Linear
    # A subclass of Linear may do more than multiply, so it is left alone.
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    if not names or not _packing_works(packed_type, model.get_submodule(names[0])):
        return False
    for name in names:
        model.set_submodule(name, packed_type(model.get_submodule(name)))
    return True


class _Float16Linear(torch.nn.Module):
    """A linear layer with float16 weights and float32 inputs, run by torch's FBGEMM kernels."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(*_weight_and_bias(linear))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)
        return outputs


class _Int8Linear(torch.nn.Module):
    """A linear layer that multiplies in int8, run by torch's oneDNN kernels.

    Each token's input and each row of weights has a scale of its own. A few channels of a
    language model are far larger than the rest, which would leave those few levels. So both sides
    are first rotated alike, which spreads them and leaves the product as it was (Ashkboos et al.
    2024, QuaRot).
    """

    def __init__(self, linear: Any) -> None:
        super().__init__()
        weight, self._bias = _weight_and_bias(linear)
        size = math.gcd(linear.in_features, _ROTATED_TOGETHER)
        self._rotation = torch.from_numpy(hadamard(size)).float() / math.sqrt(size)
        levels, scales = self._rotated_levels(weight)
        self._weight_scales = scales.flatten()
        self._weight_zeros = torch.zeros(len(weight), dtype=torch.long)
        usual_shape = [_USUAL_ROWS, linear.in_features]
        self._packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), usual_shape)

    def forward(self, inputs: Tensor) -> Tensor:
        levels, scales = self._rotated_levels(inputs.flatten(end_dim=-2))
        unsigned = levels.add_(_UINT8_ZERO).to(torch.uint8)
        given = (unsigned, 1.0, _UINT8_ZERO)
        weights = (self._packed, self._weight_scales, self._weight_zeros)
        as_plain_floats: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            *given, *weights, None, *as_plain_floats
        )
        outputs *= scales
        if self._bias is not None:
            outputs += self._bias
        return outputs.reshape(*inputs.shape[:-1], -1)

    def _rotated_levels(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate rows and quantise them to int8's range. Returns levels and per-row scales."""
        blocks = rows.reshape(-1, len(self._rotation))
        rotated = (blocks @ self._rotation).reshape(rows.shape)
        largest = rotated.abs().amax(dim=1, keepdim=True)
        scales = largest.clamp_(min=torch.finfo().eps) / _LARGEST_INT8
        return rotated.div_(scales).round_(), scales


def _weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of a linear layer, as float32."""
    return linear.weight.float(), None if linear.bias is None else linear.bias.float()


def _packing_works(packed_type: type[torch.nn.Module], linear: Any) -> bool:
    """Whether this torch can pack a linear layer, and the packed layer gives the same outputs."""
    inputs = torch.randn(4, linear.in_features, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.linear(inputs, *_weight_and_bias(linear))
    try:
        if "fbgemm" not in torch.backends.quantized.supported_engines:
            return False
        error = (packed_type(linear)(inputs) - expected).norm()
    except Exception:  # An interface that has changed may fail in any way.
        return False
    return bool(error <= _PACKING_TOLERANCE * expected.norm())
