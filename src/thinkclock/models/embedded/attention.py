"""Attention for a batch whose sequences are laid end to end, each with a cache of its own.

Every other part of a transformer treats each token alike, so only attention has to tell the
sequences apart. There is then no padding, and no cache is copied when the batch changes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from thinkclock.models.embedded import internals
from thinkclock.models.embedded.engine import Feed


def batched_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    feeds: Sequence[Feed],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """One layer's attention, in the form that `transformers.AttentionInterface` asks for.

    Args:
        module: The layer.
        query: The queries of all the new tokens, of shape [1, heads, tokens, width].
        key: Their keys. There may be fewer heads of these, each shared by several of the queries'.
        value: Their values, with as many heads as the keys.
        attention_mask: Unused: transformers makes no mask for an attention that it does not know.
        feeds: The sequences, in the order in which their tokens lie.
        scaling: The factor on the scores, if it is not the usual one.
        sliding_window: How many tokens each may look at, if the layer limits that.

    Returns:
        The output, of shape [1, tokens, heads, width], and None for the attention weights.
    """
    layer = internals.layer_index(module)
    keys_and_values = torch.cat([key, value])
    outputs = []
    start = 0
    for slot, ids in feeds:
        end = start + len(ids)
        keys, values = slot.store(layer, keys_and_values[:, :, start:end]).chunk(2)
        outputs.append(_attend(query[:, :, start:end], keys, values, scaling, sliding_window))
        start = end
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scaling: float | None, window: int | None
) -> Tensor:
    """The attention of one sequence's new tokens to all of its tokens, the new ones included."""
    _, heads, new_tokens, width = queries.shape
    _, key_heads, all_tokens, _ = keys.shape
    # Query heads that share keys are folded into one long head, so that the keys are read once.
    folded = queries.reshape(1, key_heads, -1, width)
    mask = None
    if new_tokens > 1 or window:  # Otherwise the one new token may see everything.
        mask = _causal_mask(new_tokens, all_tokens, window, keys.device)
        mask = mask.repeat(heads // key_heads, 1)
    output = scaled_dot_product_attention(folded, keys, values, mask, scale=scaling)
    return output.reshape(1, heads, new_tokens, -1)


def _causal_mask(
    new_tokens: int, all_tokens: int, window: int | None, device: torch.device
) -> Tensor:
    """For each new token, which tokens it may see: itself and those before, within any window."""
    positions = torch.arange(all_tokens, device=device)
    distance = positions[-new_tokens:, None] - positions
    visible = distance >= 0
    if window:
        visible &= distance < window
    return visible
