"""From a model's config and its named weights, to the description that the decoder takes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from packmul._arrays import Array, to_core
from packmul._blueprints.architectures import ARCHITECTURES
from packmul._blueprints.rope import read_rope
from packmul._blueprints.settings import Settings, UnsupportedError, unsupported
from packmul._tensor import QuantizedTensor

# Gives a weight by the name that Transformers has for it.
Fetch: TypeAlias = Callable[[str], QuantizedTensor | Array]
# Gives a module's adapter, if it has one, from its name and its `[..., outputs, inputs]`.
Adapt: TypeAlias = Callable[[str, tuple[int, ...]], dict[str, Any] | None]

HEAD = "lm_head.weight"

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    "relu": "relu",
}
# Settings that change what a model computes. Each is refused unless its architecture takes it.
_FOREIGN = (
    *("add_cross_attention", "attention_chunk_size", "attn_logit_softcapping", "clip_qkv"),
    *("final_logit_softcapping", "is_encoder_decoder", "no_rope_layers", "per_layer_config"),
    *("rope_interleaved", "use_bidirectional_attention", "use_qk_norm"),
    *("attention_multiplier", "embedding_multiplier", "logit_scale", "residual_multiplier"),
)
_LAYER_TYPES = ("full_attention", "sliding_attention")


class Blueprint:
    """Making one checks the whole config, before any weight is read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        named = config.get("architectures")
        if config.get("model_type") == "gemma3":  # whose text model is one that we run
            kept = {key: config[key] for key in ("eos_token_id",) if key in config}
            config = Settings(config).table("text_config") | kept
            config, named = config | {"model_type": "gemma3_text"}, None
        kind = str(config.get("model_type"))
        if kind not in ARCHITECTURES:
            raise UnsupportedError(
                f"the decoder does not implement model_type = {kind!r}; "
                f"it runs {', '.join(ARCHITECTURES)}"
            )
        self.architecture = own = ARCHITECTURES[kind]
        if named and str(named).lower() != str([own.class_name]).lower():
            raise unsupported("architectures", named)
        values = {**own.defaults, **config}
        aliased = {name: values[alias] for name, alias in own.aliases.items()}
        self.config = Settings(values | aliased)
        for key in _FOREIGN:
            if self.config.get(key) and key not in own.settings.values():
                raise unsupported(key, self.config.get(key))
        if self.config.get("is_causal") is False:
            raise unsupported("is_causal", False)

        self.embedding = f"{own.model['embedding']}.weight"
        self.context = self.config.count("max_position_embeddings")
        self.model = self._model_settings()
        self.layers = [
            self._layer_settings(index, window) for index, window in enumerate(self._windows())
        ]

    def describe(
        self, fetch: Fetch, precision: str, context: int, adapt: Adapt | None = None
    ) -> dict[str, Any]:
        own = self.architecture
        parts = {name: path for name, path in own.model.items() if name != "layers"}
        layers = [
            settings
            | self._parts(self._layer_parts(i), f"{own.model['layers']}.{i}.", fetch, adapt)
            for i, settings in enumerate(self.layers)
        ]
        whole = self._parts(parts | {"head": "lm_head"}, "", fetch, adapt)
        if adapt:
            table = tuple(fetch(self.embedding).shape)
            whole["embedding_adapter"] = adapt(own.model["embedding"], table[::-1])
        return self.model | whole | {"layers": layers, "precision": precision, "context": context}

    def _model_settings(self) -> dict[str, Any]:
        config, own = self.config, self.architecture
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        activation = str(config.get("hidden_act"))
        if activation not in _ACTIVATIONS:
            raise unsupported(own.aliases.get("hidden_act", "hidden_act"), activation)
        model: dict[str, Any] = {
            "heads": heads,
            "kv_heads": config.count("num_key_value_heads", heads),
            "head_size": config.count("head_dim", hidden // heads),
            "norm_epsilon": config.number("rms_norm_eps"),
            "activation": _ACTIVATIONS[activation],
            "embedding_scale": math.sqrt(hidden) if own.scales_embedding else 1.0,
        }
        if own.experts:
            model["active_experts"] = config.count("num_experts_per_tok")
        if self._has("norm_topk_prob"):
            model["normalize_routing"] = config.flag("norm_topk_prob")
        for name, key in own.settings.items():
            if config.get(key) is not None:
                model[name] = config.number(key)
        return model | dict(own.fixed)

    def _windows(self) -> list[int]:
        """Each layer's, or 0."""
        config, rule = self.config, self.architecture.windows
        layers = range(config.count("num_hidden_layers"))
        off = self._has("use_sliding_window") and not config.flag("use_sliding_window")
        window = (
            0 if off or config.get("sliding_window") is None else config.count("sliding_window")
        )
        if rule == "none" and 0 < window < self.context:
            raise unsupported("sliding_window", window)
        if rule == "upper":
            first = config.count("max_window_layers", least=0)
            sliding = [i >= first and window > 0 for i in layers]
        elif rule == "periodic":
            own = self._has("sliding_window_pattern")
            period = config.count("sliding_window_pattern") if own else 2
            sliding = [(i + 1) % period != 0 for i in layers]
        else:
            sliding = [rule == "all" and window > 0 for _ in layers]
        if types := config.items("layer_types"):
            if len(types) != len(layers):
                raise ValueError(f"config.json: {len(layers)} layers have {len(types)} layer_types")
            listed = [kind == "sliding_attention" for kind in types]
            unknown = any(kind not in _LAYER_TYPES for kind in types)
            if unknown or (rule in ("none", "all") and listed != sliding):
                raise unsupported("layer_types", types)
            sliding = listed
        if any(sliding) and not window:
            raise ValueError("config.json: some layers slide, but there is no sliding_window")
        return [window * slides for slides in sliding]

    def _layer_settings(self, index: int, window: int) -> dict[str, Any]:
        config, size = self.config, self.model["head_size"]
        scale = size**-0.5
        if self._has("query_pre_attn_scalar"):
            scale = (config.number("query_pre_attn_scalar") or math.nan) ** -0.5
        if self._has("scale_attn_weights"):
            scale = scale if config.flag("scale_attn_weights") else 1
            scale /= index + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        rope = read_rope(self.architecture, config, size, sliding=window > 0)
        return {"window": window, "attention_scale": scale, "rope": rope}

    def _layer_parts(self, index: int) -> dict[str, str]:
        own, config = self.architecture, self.config
        dense = not own.experts or (
            self._has("decoder_sparse_step")
            and (
                (index + 1) % config.count("decoder_sparse_step") != 0
                or index in config.items("mlp_only_layers")
            )
        )
        return {**own.attention, **(own.mlp if dense else own.experts)}

    def _has(self, key: str) -> bool:
        return key in self.architecture.defaults

    def _parts(
        self, parts: Mapping[str, str], prefix: str, fetch: Fetch, adapt: Adapt | None
    ) -> dict[str, Any]:
        described = {}
        for part, paths in parts.items():
            each = [self._part(part, prefix + path, fetch, adapt) for path in paths.split()]
            described[part] = each if part in ("qkv", "up") else each[0]
        return described

    def _part(self, part: str, path: str, fetch: Fetch, adapt: Adapt | None) -> Any:
        if part == "sinks":
            return to_core(fetch(path), path)
        stacked = ".experts." in path
        name, bias = (path, f"{path}_bias") if stacked else (f"{path}.weight", f"{path}.bias")
        weight = fetch(name)
        packed = isinstance(weight, QuantizedTensor)
        if packed and part.endswith("norm"):
            raise UnsupportedError(f"the decoder does not implement packed norms, such as {name}")
        described: dict[str, Any] = {
            "weight": weight._handle() if packed else to_core(weight, name)
        }
        if part in ("embedding", "positions"):
            return described["weight"]
        biased = self.architecture.biases.get(part, False)
        if self.config.flag(biased) if isinstance(biased, str) else biased:
            described["bias"] = to_core(fetch(bias), bias)
        turned = part in self.architecture.transposed and not packed
        if adapt and len(shape := tuple(weight.shape)) > 1:
            described["adapter"] = adapt(path, (*shape[:-2], *shape[:-3:-1]) if turned else shape)
        return {**described, "transposed": True} if turned else described
