"""Compares the config.json that a trainer left with the base's, by what each does to the maths."""

import re

from lorafleet.adapter_files import MODEL_CONFIG
from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.text.tokenizer_json import Json

HARMLESS = re.compile(
    # About the file, or about how one run computes.
    r"_.*|architectures|auto_map|model_type|.*_version|unsloth.*|(torch_)?dtype|use_cache"
    r"|(attn|cache|experts)_implementation|pretraining_tp|chunk_size_feed_forward|return_dict"
    r"|reorder_and_upcast_attn|output_.*"
    # Only for training, or for other heads.
    r"|.*(dropout|pdrop|layerdrop).*|initializer_range|init_std|.*_loss_coef|router_jitter_noise"
    r"|summary_.*|id2label|label2id|problem_type"
    # The tensors and the tokenizer say these better.
    r"|vocab_size|.*_token_(ids?|index)"
    # Compared by themselves.
    r"|quantization(_config)?"
)
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
# transformers obeys these though a family's config does not declare them.
UNDECLARED = {"is_causal": True, "sliding_window": None}
ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
UNSET = object()  # which is not null: the default of a window may be a number
SCHEME_KEYS = ("quant_method", "bits", "group_size", "load_in_4bit", "bnb_4bit_quant_type")
# Releases differ in whether they write these, and the base's weights fit only one value.
FIXED_BY_WEIGHTS = ("head_dim", "attention_bias", "mlp_bias")


def is_whole(config: Json) -> bool:
    """As transformers saves a model's, and not a few settings that were written by hand."""
    text = _text(config)
    return bool(text.get("model_type") and {"vocab_size", "hidden_size", "n_embd"} & text.keys())


def other_quantization(theirs: Json, ours: Json) -> str | None:
    """A config with none proves nothing, since trainers drop it when they unpack the weights."""
    their_scheme, our_scheme = _scheme(theirs), _scheme(ours)
    if their_scheme is None:
        return None
    if our_scheme is not None:
        shared = their_scheme.keys() & our_scheme.keys()
        if all(their_scheme[key] == our_scheme[key] for key in shared):
            return None
    return f"quantization_config {quoted(their_scheme)}"


def other_settings(theirs: Json, ours: Json, model_type: str) -> list[str]:
    """Of the text decoder, which is of that type in the base."""
    their_text, our_text = _text(theirs), _text(ours)
    their_type = their_text.get("model_type")
    if their_type not in (None, model_type, ours.get("model_type"), our_text.get("model_type")):
        return [_difference("model_type", their_type, model_type)]
    if not is_whole(theirs):
        their_text = _laid_over(their_text, our_text)
    try:
        if not _differences(_maths(their_text), _maths(our_text)):
            return []
        loaded = (_as_loaded(each, model_type) for each in (their_text, our_text))
        return _differences(*(_maths(each, ROPE_DEFAULTS) for each in loaded))
    except MemoryError:
        raise
    except Exception as error:  # each family checks its values in its own way
        cause = " ".join(str(error).split())
        raise AdapterRefusedError(
            f"{MODEL_CONFIG} is no valid config of a {model_type} model ({quoted(cause)}). Push "
            "the one that the trainer saved, or leave it out."
        ) from error


def _scheme(config: Json) -> Json | None:
    found = (part.get("quantization_config") for part in (config, _text(config)))
    stated = next(filter(None, found), None) or config.get("quantization")  # MLX's
    if not isinstance(stated, dict) or not stated:
        return None
    return {key: stated[key] for key in SCHEME_KEYS if key in stated}


def _text(config: Json) -> Json:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _laid_over(fragment: Json, whole: Json) -> Json:
    """One written by hand says nothing of what it leaves out."""
    replaced = ROPE_KEYS if fragment.keys() & ROPE_KEYS else ()
    return {key: value for key, value in whole.items() if key not in replaced} | fragment


def _as_loaded(config: Json, model_type: str) -> Json:
    """With the family's defaults and old spellings resolved, and without keys that it ignores."""
    from transformers import CONFIG_MAPPING  # seconds, so only where the two seem to differ

    kind = CONFIG_MAPPING[model_type]
    loaded = kind(**{k: v for k, v in config.items() if not _is_for_the_loader(k)}).to_dict()
    known = {*kind().to_dict(), *UNDECLARED, *FIXED_BY_WEIGHTS}
    return UNDECLARED | {key: value for key, value in loaded.items() if key in known}


def _is_for_the_loader(key: str) -> bool:
    return key.endswith(("dtype", "_implementation", "model_type", "quantization_config"))


def _differences(theirs: Json, ours: Json) -> list[str]:
    ignored = {key for key in FIXED_BY_WEIGHTS if key not in theirs or key not in ours}
    if not theirs.get("tie_word_embeddings", True):  # an untied copy answers as the tied one does
        ignored.add("tie_word_embeddings")
    keys = sorted((theirs.keys() | ours.keys()) - ignored)
    pairs = ((key, theirs.get(key, UNSET), ours.get(key, UNSET)) for key in keys)
    return [_difference(key, a, b) for key, a, b in pairs if (a or None) != (b or None)]


def _maths(config: Json, rope_defaults: Json | None = None) -> Json:
    """The settings that decide answers, in one spelling."""
    rope = _rope(config)
    unused = set(ROPE_KEYS)
    if not any(map(_depends_on_the_length, rope.values())):
        unused.add("max_position_embeddings")  # which Axolotl raises to its sequence length
    if set(config.get("layer_types") or ()) <= {"full_attention"} and (
        config.get("use_sliding_window") is False
    ):
        unused |= {"sliding_window", "max_window_layers", "layer_types"}
    kept = {k: v for k, v in config.items() if k not in unused and not HARMLESS.fullmatch(k)}
    for layers, parameters in rope.items():
        whole = (rope_defaults or {}) | parameters
        kept |= {f"RoPE's {key}{layers}": value for key, value in whole.items()}
    return kept


def _rope(config: Json) -> dict[str, Json]:
    """By the words for the layers that they apply to, if those differ."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layers = {f" for {kind}": each for kind, each in stated.items() if isinstance(each, dict)}
    outer = {key: config[key] for key in ROPE_KEYS[2:] if key in config}
    found = {}
    for layers, each in (by_layers or {"": stated}).items():
        parameters = {"rope_type": each.get("type", "default")} | outer | each
        found[layers] = {k: v for k, v in parameters.items() if k != "type" and v is not None}
    return found


def _depends_on_the_length(rope: Json) -> bool:
    if rope["rope_type"] in ("yarn", "longrope", "llama3"):
        return not {"factor", "original_max_position_embeddings"} <= rope.keys()
    return bool(rope["rope_type"] == "dynamic")


def _difference(key: str, theirs: object, ours: object) -> str:
    shown = ("unset" if value is UNSET else quoted(value) for value in (theirs, ours))
    return f"{quoted(key)[1:-1]} {', not '.join(shown)}"
