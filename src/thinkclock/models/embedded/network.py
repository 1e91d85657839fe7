"""A Hugging Face network that advances several sequences in one pass.

The new tokens of all sequences are laid end to end, so the weights are read once a step. A network
for which that does not work runs its sequences one at a time, as transformers itself would.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from thinkclock.core.errors import InputError
from thinkclock.models.embedded import internals
from thinkclock.models.embedded.attention import batched_attention
from thinkclock.models.embedded.engine import Feed, Slot

_BATCHED_ATTENTION = "thinkclock"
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
        """The logits after the trial tokens, read in two steps, the first beside a stranger."""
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
