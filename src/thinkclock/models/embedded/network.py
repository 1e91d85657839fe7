"""A Hugging Face network that advances several sequences in one pass.

The new tokens of all sequences are laid end to end, so the weights are read once a step. A network
for which that does not work runs its sequences one at a time, as transformers itself would.

Every part of a transformer but attention treats each token alike, so only attention has to tell
the sequences apart. There is then no padding, and no cache is copied when the batch changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from thinkclock.core.errors import InputError
from thinkclock.models.embedded import internals

_SPARE_TOKENS = 256
"""A buffer grows by half and by this much, so that it is seldom copied."""


@dataclass(eq=False)
class Slot:
    """The tokens that one sequence has read, and what the network remembers of them.

    Attributes:
        ids: The tokens.
        layers: Under batched attention, each layer's keys and values, as a buffer of shape
            [2, heads, tokens, width]. Only as many of its tokens count as there are ids, so
            shortening `ids` rewinds the sequence.
        own_cache: Under the network's own attention, the cache that transformers made.
        picture_inputs: The pixels of the pictures in a prompt that it has yet to read.
    """

    ids: list[int] = field(default_factory=list)
    layers: dict[int, Tensor] = field(default_factory=dict)
    own_cache: Any = None
    picture_inputs: dict[str, Tensor] = field(default_factory=dict)

    def store(self, layer: int, new: Tensor) -> Tensor:
        """Put a layer's keys and values for new tokens after those of `ids`, and return all."""
        _, heads, new_tokens, width = new.shape
        start = len(self.ids)
        end = start + new_tokens
        buffer = self.layers.get(layer)
        if buffer is None or buffer.shape[2] < end:
            larger = new.new_empty(2, heads, end + end // 2 + _SPARE_TOKENS, width)
            if buffer is not None:
                larger[:, :, :start] = buffer[:, :, :start]
            buffer = larger
            self.layers[layer] = buffer
        buffer[:, :, start:end] = new
        return buffer[:, :, :end]


class Feed(NamedTuple):
    """One sequence's share of a step.

    Attributes:
        slot: What the sequence has read so far.
        ids: The tokens that it reads in this step.
    """

    slot: Slot
    ids: list[int]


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


_BATCHED_ATTENTION = "thinkclock"
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which plans anew for each length that it has not seen, and so at each token."""
_DEFAULT_PRECISION = "float16"
_CONTEXT_IF_UNSTATED = 2**20

_TRIAL_IDS = list(range(10, 22))
"""A few tokens, of any meaning, on which to try batched attention."""
_TRIAL_FIRST_STEP = 8
_FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2
"""The relative error in logits that a different order of sums can explain."""


class Network:
    """A causal language model, on the GPU if there is one. Use it from one thread.

    Args:
        name: A Hugging Face name, or a folder.
        precision: "float32"; "int8", on a CPU; or by default "float16", which on a GPU is the
            checkpoint's own.
        sees_pictures: Whether it is a vision model, which runs its sequences one at a time.

    Raises:
        InputError: If int8 is asked for, and this machine cannot compute in it.

    Attributes:
        device: "cuda" or "cpu".
        hardware: What it runs on, in words, for a run's record.
        precision: The precision that was asked for, or the default.
        context_tokens: The most tokens that a sequence may hold.
        end_ids: The tokens that end a reply.
        rewinds: Whether it uses batched attention, whose caches can be rewound and copied.
        packed: Whether its weights are packed for a CPU, in that precision.
    """

    def __init__(self, name: str, precision: str | None, sees_pictures: bool = False) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.hardware = _describe_hardware(self.device)
        self.precision = precision if precision else _DEFAULT_PRECISION
        self._model = _load(name, self.device, self.precision, sees_pictures)
        self.context_tokens = _context_tokens(self._model)
        self.end_ids = _end_ids(self._model)
        self.packed = self.device == "cpu" and self._prepare_for_cpu()
        if self.precision == "int8" and not self.packed:
            raise InputError(
                '`precision="int8"` is for a recent x86 CPU, and does not work on '
                f"{self.hardware}; leave it out."
            )
        self.rewinds = not sees_pictures and self._switch_to_batched_attention()

    def step(self, feeds: Sequence[Feed]) -> Tensor:
        """Feed each slot its tokens. Returns a row for each: the logits after its last token."""
        with sdpa_kernel(ATTENTION_KERNELS):
            if self.rewinds:
                return self._step_together(feeds)
            return torch.stack([self._step_alone(feed) for feed in feeds])

    @torch.inference_mode()
    def adopt(self, slot: Slot, source: Slot, length: int) -> None:
        """Make `slot` hold the first `length` tokens of `source`, which may be itself.

        A network that cannot rewind empties the slot instead, and so reads those tokens again.
        """
        if not self.rewinds:
            slot.ids = []
            slot.own_cache = None
        elif slot is source:
            del slot.ids[length:]
        else:
            slot.ids = []  # So that the copies are stored from the start.
            for layer, buffer in source.layers.items():
                slot.store(layer, buffer[:, :, :length])
            slot.ids = source.ids[:length]

    @torch.inference_mode()
    def _step_together(self, feeds: Sequence[Feed]) -> Tensor:
        """One pass over the tokens of all the feeds, under batched attention."""
        tokens: list[int] = []
        positions: list[int] = []
        last_token_indices = []
        for slot, ids in feeds:
            tokens.extend(ids)
            positions.extend(range(len(slot.ids), len(slot.ids) + len(ids)))
            last_token_indices.append(len(tokens) - 1)
        logits: Tensor = self._model(
            input_ids=self._tensor([tokens]),
            position_ids=self._tensor([positions]),
            logits_to_keep=self._tensor(last_token_indices),
            use_cache=False,
            feeds=feeds,  # transformers passes a keyword that it does not know on to attention.
        ).logits
        for slot, ids in feeds:
            slot.ids.extend(ids)
        return logits[0].float().cpu()

    @torch.inference_mode()
    def _step_alone(self, feed: Feed) -> Tensor:
        """One pass over the tokens of one feed, with the network's own attention and cache."""
        slot, ids = feed
        pictures = {name: self._as_input(each) for name, each in slot.picture_inputs.items()}
        slot.picture_inputs = {}
        output = self._model(
            input_ids=self._tensor([ids]), cache=slot.own_cache, use_cache=True, **pictures
        )
        slot.own_cache = output.cache
        slot.ids.extend(ids)
        logits: Tensor = output.logits
        return logits[0, -1].float().cpu()

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def _as_input(self, values: Tensor) -> Tensor:
        """A processor's tensor on the network's device; pixels, in its type too."""
        dtype = self._model.dtype if values.is_floating_point() else values.dtype
        return values.to(self.device, dtype)

    def _prepare_for_cpu(self) -> bool:
        """Have it compute in float32, from packed weights if it can. Returns whether it can.

        All of it is never held as float32, which would double the memory that loading takes.
        """
        # These come first: a file of the checkpoint stays in memory until its last weight is gone.
        for module in self._model.modules():
            if not isinstance(module, torch.nn.Linear):
                for weight in module.parameters(recurse=False):
                    weight.data = weight.data.float()
        is_packed = self.precision != "float32" and internals.pack_weights(
            self._model, self.precision
        )
        self._model.float()
        return is_packed

    def _switch_to_batched_attention(self) -> bool:
        """Use batched attention if it gives the network's own logits. Returns whether it does.

        It does not for a network with recurrent layers, for one, since those mix the sequences.
        """
        own_attention = internals.attention_in_use(self._model)
        expected = self._step_alone(Feed(Slot(), _TRIAL_IDS))
        # Weights that are packed as float16 compute in float32 too.
        is_float32 = self._model.dtype == torch.float32 and self.precision != "int8"
        tolerance = _FLOAT32_TOLERANCE if is_float32 else _HALF_PRECISION_TOLERANCE
        try:
            transformers.AttentionInterface.register(_BATCHED_ATTENTION, batched_attention)
            self._model.set_attn_implementation(_BATCHED_ATTENTION)
            error = (self._batched_trial_logits() - expected).norm() / expected.norm()
            works = bool(error < tolerance)
        except Exception:  # A network or a library that does not fit may fail in any way.
            works = False
        if not works:
            self._model.set_attn_implementation(own_attention)
        return works

    def _batched_trial_logits(self) -> Tensor:
        """The trial tokens' logits, computed in two steps, the first batched with other tokens."""
        slot = Slot()
        stranger = Feed(Slot(), _TRIAL_IDS[::-1])
        self._step_together([stranger, Feed(slot, _TRIAL_IDS[:_TRIAL_FIRST_STEP])])
        return self._step_together([Feed(slot, _TRIAL_IDS[_TRIAL_FIRST_STEP:])])[0]


def _load(name: str, device: str, precision: str, sees_pictures: bool) -> Any:
    """Load a network for inference, in the checkpoint's own type unless float32 is asked for."""
    dtype = torch.float32 if precision == "float32" else "auto"
    loader: Any = transformers.AutoModelForCausalLM
    if sees_pictures:
        loader = transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(name, dtype=dtype)
    return model.to(device).eval().requires_grad_(False)


def _describe_hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} CPU threads, {torch.backends.cpu.get_cpu_capability()}"


def _context_tokens(model: Any) -> int:
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not stated:
        return _CONTEXT_IF_UNSTATED
    return int(stated)


def _end_ids(model: Any) -> set[int]:
    one_or_several = model.generation_config.eos_token_id
    if isinstance(one_or_several, list):
        return set(one_or_several)
    return {one_or_several}
