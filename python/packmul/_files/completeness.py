"""Finding what a checkpoint lacks, with no model to ask.

The config gives the counts, and the layers are compared with each other. A false alarm would bar a
sound model, so only what is sure is reported. The loader, which has the model, checks the rest.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from packmul._files.architecture import LAYER_COUNTS, Architecture, count_in, module_of, parts_of
from packmul._files.weight import Weight
from packmul._recipe import LayerKind

_IN_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?))\.(\d+)\.(.+)")
_TOWER = re.compile(r"vision|visual|image|video|vit\b|audio|speech")
_EXTRA = re.compile(r"mtp|nextn")  # multi-token prediction, which models load without
_NORM = re.compile(r"norm|^ln", re.IGNORECASE)
_LAYER_BIAS = re.compile(r"([nN]orm|ln_f|dense|_proj|fc\d)\.bias$")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")

# What only some of a model's like layers have, or only some files.
_OPTIONAL = re.compile(
    r"inv_freq|rotary|masked_bias|\b(attn|attention)\.bias$|causal_mask|num_batches_tracked"
    r"|relative_attention_bias|rel_attn_embed|pre_ln|indexer|cross_?att|downsample|upsample"
)
# The layers of these differ by design, in ways that their configs don't list.
_UNEVEN = {
    *("align", "axk1", "dots3_note", "efficientnet", "fun_asr_nano_encoder", "gpt_neox_japanese"),
    *("inkling2_loop_text", "kolibri1_1", "mllama", "mllama_text_model", "zamba", "zamba2", "zaya"),
    "sam3_lite_text_text_model",
}
# These don't store as many layers as their configs count.
_UNCOUNTED = {
    "deci",
    "dory",
    "nemotron-nas",
    "efficientnet",
    "groupvit",
    "hrm_text",
    "pe_audio_encoder",
}
# Settings that rule out a token embedding, whatever `vocab_size` says.
_NO_TEXT = {"conv_dim", "num_mel_bins", "patch_size", "blank_token_id", "cross_attention_frequency"}
# A layer that starts with a norm leaves its output for a last one.
_FIRST_NORMS = {f"{name}.weight" for name in ("input_layernorm", "operator_norm", "norm")}
_EMBEDDINGS = {"gpt2": "wte", "bert": "word_embeddings"}

# Even layers of two kinds both have these, if one does.
_SHARED_NORMS = {
    *("input_layernorm", "post_attention_layernorm", "pre_ff_layernorm"),
    *("operator_norm", "ffn_norm"),
}
# A module that has all of the first has one of the second.
_COMPANIONS = (
    (("gate_proj", "up_proj"), ("down_proj",)),
    (("gate_proj", "down_proj"), ("up_proj",)),
    (("w1", "w3"), ("w2",)),
    (("w2", "w3"), ("w1",)),
    (("q_proj", "k_proj"), ("v_proj",)),
    (("q_proj", "v_proj"), ("k_proj",)),
    (("k_proj", "v_proj", "o_proj"), ("q_proj",)),
    (("k_proj", "v_proj", "out_proj"), ("q_proj",)),
    (("q_layernorm", "k_proj"), ("k_layernorm",)),
    (("k_layernorm", "q_proj"), ("q_layernorm",)),
    (("q_norm", "k_proj"), ("k_norm",)),
    (("k_norm", "q_proj"), ("q_norm",)),
    (("experts",), ("gate", "router")),
    (("A_log", "conv1d"), ("out_proj", "o_proj")),
    (("A_log", "in_proj"), ("conv1d",)),
    (("A_log", "conv1d", "out_proj"), ("in_proj", "in_proj_qkvz", "in_proj_qkv")),
    (("conv", "in_proj"), ("out_proj",)),
    (("conv", "out_proj"), ("in_proj",)),
)
# These do without one of them.
_SPARE = {"gemma4_text", "gemma4_unified_text", "jetmoe", "timesfm"}

_PRE_NORMS = ("input_layernorm", "post_attention_layernorm")
_ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_LLAMA = (*_ATTENTION, *_PRE_NORMS, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_GEMMA2 = (*_LLAMA, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_PHI3 = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
# For the commonest architectures, the modules of every layer.
_MODULES = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "qwen2", "gemma", "granite"), _LLAMA),
    **dict.fromkeys(("mixtral", "gpt_oss", "qwen2_moe", "granitemoe"), (*_ATTENTION, *_PRE_NORMS)),
    "qwen3": (*_LLAMA, *_HEAD_NORMS),
    "qwen3_moe": (*_ATTENTION, *_PRE_NORMS, *_HEAD_NORMS),
    "gemma2": _GEMMA2,
    "gemma3_text": (*_GEMMA2, *_HEAD_NORMS),
    "phi3": (*_PHI3, *_PRE_NORMS),
    "gpt2": ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"),
}
_WRAPPED = {*_MODULES, "gemma4_text", "llama4_text", "qwen3_5_text", "qwen3_5_moe_text"}


@dataclass(frozen=True)
class _Stack:
    prefix: str
    layers: Mapping[int, set[str]]  # the rest of the names in each

    @property
    def size(self) -> int:
        return sum(map(len, self.layers.values()))


def missing(weights: Sequence[Weight], architecture: Architecture) -> str | None:
    """The name of a tensor that should be there, and how that is known."""
    weights = [weight for weight in weights if not _EXTRA.search(weight.name)]
    found: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for weight in weights:
        if parts := _IN_LAYER.fullmatch(weight.name):
            found[parts[1]][int(parts[2])].add(parts[3])
    stacks = [_Stack(prefix, dict(sorted(layers.items()))) for prefix, layers in found.items()]
    counts = dict(_counts(stacks, architecture.config))
    faults = chain(
        *(_in_stack(stack, counts.get(stack.prefix, 0), architecture) for stack in stacks),
        _in_experts(weights, architecture),
        _outside(weights, stacks, architecture),
        _beside_biases(weights),
    )
    return next(faults, None)


def _counts(stacks: Sequence[_Stack], config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """How many layers each stack should have, where it is plain which setting is its own."""

    def own(among: Sequence[_Stack], count: int) -> Iterator[tuple[str, int]]:
        if among and count:
            fits = [stack for stack in among if max(stack.layers) + 1 >= count]
            yield max(fits or among, key=lambda stack: stack.size).prefix, count

    if any("depths" in part for part in parts_of(config)) and "text_config" not in config:
        return  # its stages have layers of their own
    text, vision = config.get("text_config") or config, config.get("vision_config")
    rest = [stack for stack in stacks if not _TOWER.search(stack.prefix)]
    decoders = [stack for stack in rest if "decoder" in stack.prefix]
    encoders = [stack for stack in rest if "encoder" in stack.prefix and stack not in decoders]
    if decoders and (count := count_in(text, "decoder_layers", "num_decoder_layers")):
        yield from own(decoders, count)
        yield from own(encoders, count_in(text, "encoder_layers", "num_layers"))
    else:
        yield from own(rest, count_in(text, *LAYER_COUNTS))
    if isinstance(vision, dict) and "depths" not in vision:
        towers = [stack for stack in stacks if re.search("vision|visual", stack.prefix)]
        yield from own(towers, count_in(vision, "depth", "num_hidden_layers"))


def _in_stack(stack: _Stack, count: int, architecture: Architecture) -> Iterator[str]:
    types = architecture.model_types
    for index in range(0 if types & _UNCOUNTED else count):
        if index not in stack.layers:
            like = min(next(iter(stack.layers.values())))
            yield (
                f"{stack.prefix}.{index}.{like}, and the rest of that layer: config.json has "
                f"{count} layers"
            )
    # A model that brings its own code may do anything. Layers past the count predict more tokens.
    kind = str(architecture.text_config.get("model_type"))
    if types & _UNEVEN or ("auto_map" in architecture.config and kind not in _MODULES):
        return
    distinct = {
        (frozenset(names), _kind(index, count, architecture.text_config)): index
        for index, names in reversed(list(stack.layers.items()))
        if index < count
    }
    for (names, own_kind), index in reversed(distinct.items()):
        own = f"{stack.prefix}.{index}."
        for (others, other_kind), other in distinct.items():
            for name in _lacking(names, others, own_kind == other_kind):
                yield f"{own}{name}, which layer {other} has"
        if not _TOWER.search(stack.prefix):
            wanted = (f"{module}.weight" for module in _MODULES.get(kind, ()))
            yield from (own + name for name in wanted if name not in names)
            if not types & _SPARE:
                yield from (own + name for name in _without_companions(names))


def _kind(index: int, count: int, config: Mapping[str, Any]) -> str:
    """All that the config says of one layer."""
    if config.get("model_type") in _MODULES:  # whose layers differ only in how they attend
        return ""
    listed = [v[index] for v in config.values() if isinstance(v, list) and len(v) == count > index]
    shares_keys = index >= count - count_in(config, "num_kv_shared_layers")
    lacks_norm = index == 0 and "modernbert" in str(config.get("model_type"))
    return str([*listed, shares_keys, lacks_norm])


def _lacking(names: frozenset[str], others: frozenset[str], alike: bool) -> Iterator[str]:
    """A module lacks something if its like has all that it has, and more. If each has something
    that the other has not, they are of two kinds, as in a hybrid."""
    own, theirs = _children(names), _children(others)
    for module, children in own.items():
        like = theirs.get(module, set())
        extra = like - children
        if not (alike and children <= like):
            same_norms = all(child in like for child in children if _NORM.search(child))
            extra &= _SHARED_NORMS if same_norms and not module else set()
        for child in sorted(extra):
            yield min(name for name in others if f"{name}.".startswith(f"{module}{child}."))


def _children(names: frozenset[str]) -> dict[str, set[str]]:
    children = defaultdict(set)
    for name in sorted(names):
        if not _OPTIONAL.search(name):
            parts = name.split(".")
            for depth, part in enumerate(parts):
                children["".join(f"{outer}." for outer in parts[:depth])].add(part)
    return children


def _without_companions(names: frozenset[str]) -> Iterator[str]:
    for module, children in _children(names).items():
        for having, needed in _COMPANIONS:
            if children >= set(having) and children.isdisjoint(needed):
                yield f"{module}{needed[0]}.weight"
        layers = {child for child in children if not _NORM.search(child)}
        if module == "self_attn." and layers == {"q_proj", "k_proj", "v_proj"}:
            yield f"{module}o_proj.weight"


def _in_experts(weights: Sequence[Weight], architecture: Architecture) -> Iterator[str]:
    """Gaps among them were found as they were fused."""
    names = {weight.name for weight in weights}
    for weight in weights:
        if architecture.is_experts(weight.name) and not _TOWER.search(weight.name):
            held = {found[1] for key in weight.keys if (found := _EXPERT.search(key))}
            if 0 < len(held) < architecture.experts:
                name = _EXPERT.sub(f".experts.{len(held)}.", weight.keys[0])
                yield f"{name}: config.json has {architecture.experts} experts"
            if weight.shape and weight.shape[0] < architecture.experts:
                yield f"some of {weight.name}: config.json has {architecture.experts} experts"
            if not weight.name.endswith(".down_proj"):
                others = ["down_proj"]
            else:
                others = ["gate_up_proj", "up_proj", "w13_weight"]
            if not any(f"{module_of(weight.name)}.{other}" in names for other in others):
                yield f"{module_of(weight.name)}.{others[0]}"


def _outside(
    weights: Sequence[Weight], stacks: Sequence[_Stack], architecture: Architecture
) -> Iterator[str]:
    """The embedding, the last norm and the head of a model that takes text."""
    text = architecture.text_config
    vocabulary = count_in(text, "vocab_size")
    if not (vocabulary and any(count_in(text, key) for key in (*LAYER_COUNTS, "decoder_layers"))):
        return
    own = [stack for stack in stacks if not _TOWER.search(stack.prefix)]
    kind = str(text.get("model_type"))
    if not own:
        if kind in _MODULES:
            yield f"all its layers, with their {_MODULES[kind][0]}.weight"
        return
    count = architecture.layers
    main = max(
        own,
        key=lambda stack: (len(stack.layers) == count, "encoder" not in stack.prefix, stack.size),
    )
    base = main.prefix[: main.prefix.rfind(".") + 1].removesuffix("encoder.")
    outside = [weight for weight in weights if not _IN_LAYER.fullmatch(weight.name)]
    heads = [w for w in outside if architecture.role(w.name, (0, 0)) is LayerKind.HEAD]
    tables = [
        weight
        for weight in outside
        if architecture.is_token_embedding(weight.name.replace("wte.embedding", "wte.weight"))
        or (weight not in heads and _has_rows(weight, vocabulary))
    ]
    ties = [part.get("tie_word_embeddings") for part in (architecture.config, text)]
    untied = False in ties and True not in ties
    takes_text = _NO_TEXT.isdisjoint(text) and "encoder_config" not in text
    if not tables and (untied or not heads) and takes_text:
        yield f"its token embedding, {_EMBEDDINGS.get(kind, base + 'embed_tokens')}.weight"
    generates = architecture.class_name.endswith(("ForCausalLM", "LMHeadModel")) or (
        architecture.class_name.endswith("ForConditionalGeneration") and kind in _WRAPPED
    )
    if generates and untied and not heads and len(tables) < 2:
        yield "lm_head.weight: config.json does not tie it to the embedding"
    first = next(iter(main.layers.values()))
    if kind in _MODULES or (generates and not first.isdisjoint(_FIRST_NORMS)):
        beside = (w.name.removeprefix(base) for w in outside if w.name.startswith(base))
        if not any(_NORM.search(name) and not _TOWER.search(name) for name in beside):
            yield f"its last norm, {base}{'ln_f' if kind == 'gpt2' else 'norm'}.weight"


def _beside_biases(weights: Sequence[Weight]) -> Iterator[str]:
    counts = Counter(module_of(weight.name) for weight in weights)
    for weight in weights:
        if _LAYER_BIAS.search(weight.name) and counts[module_of(weight.name)] == 1:
            yield f"{module_of(weight.name)}.weight, though it has that layer's bias"


def _has_rows(weight: Weight, vocabulary: int) -> bool:
    """Some tables are padded."""
    if re.search(r"position|wpe|per_layer|dense|pooler|patch", weight.name):
        return False
    shape = weight.logical_shape()
    return len(shape) == 2 and vocabulary <= shape[0]
