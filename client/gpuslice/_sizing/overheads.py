"""The memory that an engine takes beyond a model's stored weights and its cache.

docs/sizing.md compares these with the figures that vLLM's users have published.
"""

from math import ceil

from gpuslice._sizing.checkpoint import Config
from gpuslice._sizing.split import Split
from gpuslice_shared.base.slot_env import CONTEXT_MIB
from gpuslice_shared.base.units import MIB

# The estimate of the activations was compared with published figures at this pass, so a smaller one does not lower it.
_LEAST_BATCH_TOKENS = 8192
_ACTIVATION_BYTES = 2
_COLLECTIVES_MIB = 2048  # The buffers of NCCL and of the engine's own all-reduce, on each tensor-parallel rank.
# vLLM samples for 1,024 requests at once on a large GPU. Published peaks come to 16 bytes for each of their logits.
_SAMPLING_BYTES = 1024 * 16
_USUAL_ROTARY_MIB = 128  # Tables up to this size fit in what is allowed for the CUDA context.
# MXFP4 kernels work on tiles of these sizes, so vLLM pads each expert to them. These are the Marlin kernel's, which
# any GPU can fall back to. Hopper's own kernel pads a little less, and Blackwell's a little more.
_HIDDEN_TILE = 256
_WIDTH_TILE = 128
_MXFP4_BYTES = 4.25 / 8


def workspace_mib(text: Config, tensor: int, batch_tokens: int) -> int:
    """Return the MiB on one GPU for the CUDA context, the activations, the ranks' buffers and large rotary tables."""
    activations = _activations_mib(text, tensor, batch_tokens)
    collectives = _COLLECTIVES_MIB if tensor > 1 else 0
    return CONTEXT_MIB + activations + collectives + max(0, rotary_mib(text) - _USUAL_ROTARY_MIB)


def sampling_excess_mib(text: Config, tensor: int, batch_tokens: int) -> int:
    """Return the MiB by which sampling for a full batch exceeds the activations, whose memory it reuses."""
    sampling = ceil(_SAMPLING_BYTES * text.positive("vocab_size") / MIB)
    return max(0, sampling - _activations_mib(text, tensor, batch_tokens))


def _activations_mib(text: Config, tensor: int, batch_tokens: int) -> int:
    # A rank holds four copies of the hidden state, and its part of three of the MLP's, which is four times as wide.
    values = max(batch_tokens, _LEAST_BATCH_TOKENS) * text.positive("hidden_size") * (4 + 12 / tensor)
    return ceil(_ACTIVATION_BYTES * values / MIB) or CONTEXT_MIB


def rotary_mib(text: Config) -> int:
    """Return the MiB of the tables of sines and cosines, which every GPU holds for the model's longest context."""
    positions = text.positive("max_position_embeddings")
    head = text.positive("head_dim") or text.positive("hidden_size") // (text.positive("num_attention_heads") or 1)
    rotary = text.positive("qk_rope_head_dim", "rotary_dim")
    rope = text.part("rope_parameters") or text.part("rope_scaling") or Config({})
    # Each kind of layer has a table of its own, if it has settings of its own.
    tables = {kind: part for kind in rope.values if (part := rope.part(kind))} or {"full_attention": rope}
    values = 0.0
    for kind, table in tables.items():
        is_stretched = table.get("rope_type", table.get("type")) == "linear"
        length = positions * (_factor(table, "factor") if is_stretched else 1)
        if kind == "full_attention" and text.positive("global_head_dim"):
            values += length * text.positive("global_head_dim")
        else:
            values += length * (rotary or head * min(_factor(each, "partial_rotary_factor") for each in (table, text)))
    return ceil(2 * values / MIB)


def mxfp4_padding(text: Config, split: Split, layers: int) -> float:
    """Return the bytes that padding adds to the MXFP4 experts of so many layers, on one GPU."""
    hidden = text.positive("hidden_size")
    width: float = text.positive("moe_intermediate_size", "intermediate_size")
    experts: float = text.positive("num_local_experts", "num_experts", "n_routed_experts")
    if split.expert_parallel:
        experts /= split.tensor
    else:
        width /= split.tensor
    padded = ceil(hidden / _HIDDEN_TILE) * _HIDDEN_TILE * ceil(width / _WIDTH_TILE) * _WIDTH_TILE
    return 3 * layers * experts * (padded - hidden * width) * _MXFP4_BYTES


def _factor(config: Config, key: str) -> float:
    """Return a key's value if it is a plausible factor, and otherwise 1."""
    value = config.get(key)
    return float(value) if type(value) in (int, float) and 0 < value <= 2**20 else 1.0
