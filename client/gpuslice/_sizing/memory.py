"""Adds up the memory that one replica of a model needs on each of its GPUs."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Self

from gpuslice._sizing import language_model, layer_types, model_files, overheads
from gpuslice._sizing.cache import Cache
from gpuslice._sizing.checkpoint import Unsized
from gpuslice._sizing.options import Options, margin_percent
from gpuslice._sizing.split import Split
from gpuslice._sizing.weights import Weights
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.units import MIB, parse_size
from gpuslice_shared.spec.precision import BITS, Precision

__all__ = ["Memory", "Model", "Options"]

_ROUGHNESS_MIB = 1024  # The workspace is not known more closely than this, so a smaller shortfall gets no warning.


@dataclass(frozen=True, kw_only=True)
class Memory:
    """An estimate and its parts. Sizes are for each GPU of the pipeline stage that needs most."""

    weights_mib: int
    kv_mib: int
    workspace_mib: int
    graphs_mib: int
    margin_mib: int
    total_mib: int
    tensor_parallel: int
    pipeline_parallel: int
    parameters: int | None
    precision: Precision | None
    weights_from: str
    kv_bytes_per_token: int | None  # For the whole model, without the copies that ranks may hold.
    kv_reserve_mib: int = 0  # What vLLM sets aside beyond `kv_mib`, for models with windows or several kinds of layer.
    expert_parallel: bool = False
    tokens: int = 0  # The tokens of all requests together.
    context: int | None = None  # The tokens of one request, if they were given.
    requests: int | None = None  # The requests at once, if they were given or follow from `context`.
    state_bytes_per_request: int = 0  # The fixed states of the whole model, which are part of `kv_mib`.
    cache_layers: dict[str, int] = field(default_factory=dict)  # The number of layers of each kind.
    warnings: tuple[str, ...] = ()  # Each is a sentence about something that makes the estimate less sure.


class Model:
    """A model that can be sized, read from its config at `path` and the weights beside that.

    Whatever the config does not tell is None, and the stored weights or the options must then stand in for it.
    """

    def __init__(self, path: Path, options: Options) -> None:
        self.options = options
        self.outer = outer = model_files.read_config(path)
        self.text = language_model.find(outer)  # The language model's part of the config.
        self.weights = Weights(path, outer, self.text, options)
        self._layers = _if_known(lambda: layer_types.count(self.text))
        self._heads = _if_known(lambda: self.text.count("num_attention_heads"))
        self._cache: Cache | None = None
        self._cache_refusal: str | None = None
        try:
            self._cache = Cache(self.outer, self.text, self._kv_bits, self.weights.activation_bits, self.max_context)
        except Unsized as error:
            remedy = "give the cache's size with --kv"
            self._cache_refusal = f"{path}: {error}, so its KV cache cannot be worked out; {remedy}"
        self._require_cache()

    @property
    def max_context(self) -> int | None:
        """The most tokens that one request may have, if the config says."""
        return _if_known(lambda: self.text.count("max_position_embeddings"))

    def with_load(self, *, tokens: int | None = None, context: int | None = None, requests: int | None = None) -> Self:
        """Return this model under another load, without reading its files again."""
        other = copy(self)
        other.options = self.options.model_copy(update={"tokens": tokens, "context": context, "requests": requests})
        other._require_cache()
        return other

    def splits(self, tensor: int, pipeline: int = 1) -> bool:
        """Whether the heads divide evenly among `tensor` ranks, and there is a layer for each of `pipeline` stages."""
        return self._indivisible(tensor) is None and pipeline <= (self._layers or pipeline)

    def memory(self, tensor: int = 1, pipeline: int = 1, expert_parallel: bool = False) -> Memory:
        """Return the estimate for this parallelism, or raise BadInput if the model cannot be split so."""
        options = self.options
        cache = self._cache
        if heads := self._indivisible(tensor):
            raise BadInput(f"tensor_parallel: its {heads} cannot be divided evenly among {tensor} ranks")
        if not self.splits(1, pipeline):
            raise BadInput(f"pipeline_parallel: it has only {self._layers} layers")
        split = Split(tensor, pipeline, expert_parallel)
        stages = [self._stage(split, stage) for stage in range(pipeline)]
        weights, kv, kv_reserve = (ceil(amount / MIB) for amount in max(stages, key=sum))
        workspace = options.workspace
        if workspace is None:
            workspace = overheads.workspace_mib(self.text, tensor, options.batch_tokens)
        subtotal = weights + kv + kv_reserve + workspace + options.graphs
        percent = margin_percent(options.margin)
        margin = parse_size(options.margin) if percent is None else ceil(subtotal * percent / 100)
        return Memory(
            weights_mib=weights,
            kv_mib=kv,
            kv_reserve_mib=kv_reserve,
            workspace_mib=workspace,
            graphs_mib=options.graphs,
            margin_mib=margin,
            total_mib=subtotal + margin,
            tensor_parallel=tensor,
            pipeline_parallel=pipeline,
            parameters=self.weights.parameters,
            precision=self.weights.precision,
            weights_from=self.weights.source,
            kv_bytes_per_token=cache.bytes_per_token if cache else None,
            state_bytes_per_request=cache.bytes_per_request if cache else 0,
            cache_layers=cache.kinds if cache else {},
            expert_parallel=expert_parallel,
            tokens=options.total_tokens,
            context=options.context,
            requests=options.requests or (ceil(options.total_tokens / options.context) if options.context else None),
            warnings=tuple(self._warnings(tensor, workspace, margin)),
        )

    def _warnings(self, tensor: int, workspace: int, margin: int) -> Iterator[str]:
        """Yield a sentence for each thing that makes an estimate less sure."""
        options = self.options
        yield from self.weights.warnings
        # A default limit is often far below the model's own, so only one that the config states is compared.
        limit = self.max_context if "max_position_embeddings" in self.text.values else None
        if options.context and limit and options.context > limit:
            yield (
                f"The config allows {limit:,} tokens in a request, so an engine may refuse "
                f"{options.context:,} unless you extend the model's context."
            )
        if self._cache and options.kv is None:
            yield from self._cache.warnings(options)
        if options.workspace is None and not layer_types.is_encoder(self.text):
            excess = overheads.sampling_excess_mib(self.text, tensor, options.batch_tokens)
            if excess > margin + _ROUGHNESS_MIB:
                yield (
                    f"Its vocabulary is large, so sampling for 1,024 requests at once takes about {excess:,} MiB more "
                    f"than the workspace. Lower vLLM's --max-num-seqs, or give --workspace {workspace + excess}MiB."
                )

    def _require_cache(self) -> None:
        """Raise Unsized if the load needs a cache whose size is neither known nor given."""
        if self._cache_refusal and self.options.kv is None and self.options.total_tokens:
            raise Unsized(self._cache_refusal)

    def _indivisible(self, tensor: int) -> str | None:
        """Return, in words, the heads that so many ranks cannot divide. Return None if they can divide all."""
        attention = f"{self._heads} attention heads" if self._heads and self._heads % tensor else None
        cached = self._cache.indivisible(tensor) if self._cache else None
        return " and ".join(filter(None, (attention, cached))) or None

    @property
    def _kv_bits(self) -> int:
        if self.options.kv_dtype:
            return BITS[self.options.kv_dtype]
        return self.weights.kv_bits or self.weights.activation_bits

    def _stage(self, split: Split, stage: int) -> tuple[float, float, float]:
        """Return the bytes of weights, of KV cache and of the cache's reserve on one GPU of a stage."""
        weights = self.weights.on_gpu(split, stage, self._layers)
        # A size that the user gave is taken as loaded. GGUF files, which have no quantisation config, are not padded.
        if self.weights.precision == "mxfp4" and self.weights.quantisation and self.options.weights is None:
            weights += overheads.mxfp4_padding(self.text, split, len(split.layers(self._layers or 0, stage)))
        if self.options.kv is not None or self._cache is None:
            return weights, (self.options.kv or 0) * MIB, 0.0
        return weights, *self._cache.on_gpu(self.options, split, stage)


def _if_known(read: Callable[[], int]) -> int | None:
    """Return a dimension, or None if the config does not give it."""
    try:
        return read()
    except Unsized:
        return None
