"""Checks whether an adapter was trained on the base that it is pushed to.

The evidence is the model's name and revision, the trainer's arguments, and any config.json. Each
`*_mismatch` function describes how the trainer's base ("theirs") differs from the served one
("ours"), in words that `other_base_error` puts into a refusal.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lorafleet.adapter_files import MODEL_CONFIG, run_folders
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.trainer_args import TrainerArgs
from lorafleet_deployments.intake.parsed_adapter import ParsedAdapter
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models import bitsandbytes, gguf
from lorafleet_deployments.models.files import ConfigNeededError
from lorafleet_deployments.text.tokenizer import Json
from lorafleet_store.names import quoted
from lorafleet_store.records import Base

MAX_CHANGES_SHOWN = 4
UNPINNED = "main"  # which does not say what weights the trainer had
UNQUANTIZED = "the unquantized model"
# By how a mismatch starts.
HINTS = {
    "the model ": " If that is a local folder, put ./ before its name in the config.",
    UNQUANTIZED: " If the trainer loaded that in 4 bits, show it by saving `model.config` beside "
    "the adapter.",
}


def find_mismatches(
    adapter: ParsedAdapter,
    upload: UploadedFiles,
    folder: PurePosixPath,
    trainer_args: TrainerArgs,
    base: Base,
    names: Sequence[str],
    base_config: Path | None,
) -> list[str]:
    """Describes each way in which the adapter's files show another base."""
    their_config = _saved_config(upload, folder)
    stated_method = _stated_quantization(their_config or {}).get("quant_method")
    is_qlora = bool(trainer_args.quantization) or stated_method == bitsandbytes.METHOD
    found = model_mismatch(adapter, base, names, upload.warnings, is_qlora)
    if their_config is not None:
        found += config_mismatch(their_config, base, base_config)
    # A trainer leaves a quantized checkpoint as it is, whatever its arguments say.
    theirs = ModelName.parse(adapter.trained_on or "")
    if not (base.quantization and (theirs.is_quantized or _is_source(theirs, names))):
        found += trainer_args_mismatch(trainer_args, base, base_config)
    return found


def model_mismatch(
    adapter: ParsedAdapter,
    base: Base,
    names: Sequence[str],
    warnings: list[str],
    is_qlora: bool = False,
) -> list[str]:
    """Compares the model that the adapter names with the base, and warns if it cannot.

    `names` are the base's source, and then the names that it is known by. `is_qlora` says that the
    trainer quantized the model that it names, in a way that other checks compare.
    """
    if not adapter.trained_on:
        return []
    theirs, ours = ModelName.parse(adapter.trained_on), [ModelName.parse(name) for name in names]
    # Our own exports name the id. It may be anything, so by itself it rules nothing out.
    known = [*ours, ModelName.parse(base.id)]
    shown = quoted(str(theirs) if theirs.is_on_a_hub else adapter.trained_on)
    if base.quantization == gguf.METHOD:
        is_ours = _names_our_gguf(adapter.trained_on, base, names)
        return [] if is_ours else [f"{shown}, and not this quantized GGUF file"]
    is_original = (
        base.quantization == bitsandbytes.METHOD
        and not _is_source(theirs, names)
        and any(map(theirs.is_original_of, known))
    )
    if is_original and not is_qlora:
        return [f"{UNQUANTIZED} {shown}"]
    if is_original and any(module.is_stack for module in base.modules.values()):
        # transformers 4 quantized experts, transformers 5 does not, and no setting tells which.
        return [f"a copy of {shown} whose experts may be quantized in another way"]
    if is_original or any(map(theirs.is_same_model, known)):
        return _revision_mismatch(theirs, adapter.revision or theirs.revision, base, ours, warnings)
    is_named = base.commit or len(ours) > 1 or any(name.is_on_a_hub for name in ours)
    can_compare = theirs.is_on_a_hub and is_named
    if theirs.is_quantized and (can_compare or not base.quantization):
        return [f"the quantized model {shown}"]
    if can_compare:
        return [f"the model {shown}"]
    warnings.append(
        f"The adapter names {shown} as its base, which cannot be compared with {base.id}. Its "
        "shapes fit, but it answers as trained only if the two have the same weights."
    )
    return []


def _names_our_gguf(trained_on: str, base: Base, names: Sequence[str]) -> bool:
    """A GGUF base is often called after its unquantized model, so such a name shows nothing."""
    theirs = ModelName.parse(trained_on)
    if theirs.is_on_a_hub and not theirs.is_quantized:
        return False
    return trained_on in (base.id, *names)


def _is_source(theirs: "ModelName", names: Sequence[str]) -> bool:
    return bool(names) and theirs.is_same_repository(ModelName.parse(names[0]))


def _saved_config(upload: UploadedFiles, folder: PurePosixPath) -> Json | None:
    """Returns the model's config.json that is nearest to the adapter's folder, if there is one."""
    candidates = (each / MODEL_CONFIG for each in run_folders(folder))
    if not (file := next((each for each in candidates if each in upload.files), None)):
        return None
    config = upload.read_json(file)
    return config if file.parent == folder or _is_full_config(config) else None  # a script's, say


def _read_our_config(base: Base, base_config: Path | None) -> Json:
    if base_config is None:
        raise ConfigNeededError(base.id)
    return dict(json.loads(base_config.read_bytes()))


def config_mismatch(theirs: Json, base: Base, base_config: Path | None) -> list[str]:
    """Compares the trainer's config.json with the base's."""
    ours = _read_our_config(base, base_config)
    found = [
        quantization_mismatch(theirs, ours)
        or _scheme_mismatch(_stated_quantization(theirs), ours, base),
        *settings_mismatch(theirs, ours, base.model_type),
    ]
    changes = [change for change in found if change]
    if len(changes) > MAX_CHANGES_SHOWN:
        changes[MAX_CHANGES_SHOWN:] = [f"and {len(changes) - MAX_CHANGES_SHOWN} more"]
    return [f"a {MODEL_CONFIG} with {'; '.join(changes)}"] if changes else []


def trainer_args_mismatch(
    trainer_args: TrainerArgs, base: Base, base_config: Path | None
) -> list[str]:
    """Reports that the trainer quantized its model, unless the base is quantized in that way."""
    setting, stated = trainer_args.quantization, trainer_args.quantization_config
    if not setting:
        return []
    if stated["quant_method"] != base.quantization:
        return [f"a copy that its trainer quantized ({setting})"]
    if base.quantization != bitsandbytes.METHOD:
        return []
    difference = _scheme_mismatch(stated, _read_our_config(base, base_config), base)
    return [f"a copy that its trainer quantized with {difference}"] if difference else []


def other_base_error(other_base: str, base: Base) -> AdapterRefusedError:
    """Returns the refusal of an adapter whose base differs as `other_base` says."""
    hint = next((text for start, text in HINTS.items() if other_base.startswith(start)), "")
    return AdapterRefusedError(
        f"This adapter was trained on another base than {base.id}: {other_base}.{hint} It would "
        "not answer as it did for its trainer. Push it to the base it was trained on, or serve "
        'it here all the same with `--accept other-base` (in the SDK, accept="other-base").'
    )


# Names and revisions

MAX_NAME_LENGTH = 400  # only a name's end matters
_REPO = r"(?P<owner>[\w.-]+)/(?P<name>[\w.-]+)"
# The first that matches says which repository it is. Anything else is a folder of the trainer's.
HUB_FORMS = [
    re.compile(form)
    for form in (
        r"(^|/)models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<revision>[0-9a-f]+)$",
        rf"/modelscope/(hub/)?(models/)?{_REPO}$",
        rf"^(https?://)?(www\.)?(huggingface\.co|hf\.co|hf-mirror\.com|modelscope\.(cn|ai)/models)"
        rf"/{_REPO}(/tree/(?P<revision>[^/]+))?$",
        rf"^(hf://)?(?!\.){_REPO}(@(?P<revision>[^/]+))?$",
        r"^(?P<owner>)(?P<name>(distil)?gpt2(-medium|-large|-xl)?)$",  # older than owners
    )
]
# A relative path of two parts is spelt like a repository, so only its words give it away.
RELATIVE_PATH = re.compile(
    r"((\w+[-_])?(models?|outputs?|checkpoints?|ckpts?|weights)|out|data|saves|runs|results|cache"
    r"|pretrained|local|tmp)/[^/]+|[^/]+/(checkpoint-\d+|merged\w*|final|base|model)"
)
# What mirrors and renamings add to a name without changing the weights.
COSMETIC_AFFIX = re.compile(
    r"^meta-(?=llama)|-(hf|ms|mlx|bf16|fp?16|fp?32|safetensors|sharded)(?=-|$)"
)
QUANTIZED = re.compile(
    r"(^|[-.])(bnb|gptq|awq|gguf|hqq|aqlm|exl\d|quantized|[1-8]-?bits?|[\d.]+bpw|int[2-8]"
    r"|(mx|nv)?fp[468]|nf4|w\da\d+|q[2-8]-[01k](?!.*unquantized))(?=[-.]|$)"
)
# What a bitsandbytes checkpoint adds to the name of the model that it was made from.
FOUR_BIT_SUFFIX = re.compile(r"(-(unsloth|bnb|bitsandbytes|nf4|fp4|int4|4-?bits?|quantized))+$")
HUB_TIMEOUT_S = 10
REVISION = re.compile(r"\w[\w.+=-]{0,127}(/\w[\w.+=-]{0,127}){0,8}", re.ASCII)
WEIGHT_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


@dataclass(frozen=True)
class ModelName:
    """What a trainer's name for a model tells: its repository, its revision and its precision."""

    name: str  # of the repository, or the last part of a path
    owner: str | None = None  # None for a folder
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        path = text.strip()[-MAX_NAME_LENGTH:].replace("\\", "/").rstrip("/")
        match = next(filter(None, (form.search(path) for form in HUB_FORMS)), None)
        if match is None or RELATIVE_PATH.fullmatch(path):
            return cls(path.rpartition("/")[2])
        name = match["name"].replace("___", ".")  # as ModelScope's cache writes a dot
        return cls(name, match["owner"], match.groupdict().get("revision"))

    @property
    def is_on_a_hub(self) -> bool:
        return self.owner is not None

    @property
    def is_quantized(self) -> bool:
        return bool(QUANTIZED.search(self._normalized))

    def is_same_repository(self, other: "ModelName") -> bool:
        return str(self).lower() == str(other).lower()

    def is_same_model(self, other: "ModelName") -> bool:
        """Returns whether the two name the same weights.

        A mirror keeps the weights, but each owner's quantization is its own.
        """
        if self.is_quantized and self.owner and other.owner:
            return self.is_same_repository(other)
        return self._normalized == other._normalized

    def is_original_of(self, checkpoint: "ModelName") -> bool:
        """Returns whether this names the model that a bitsandbytes checkpoint was made from."""
        original = FOUR_BIT_SUFFIX.sub("", checkpoint._normalized)
        # A folder that has the checkpoint's own name is taken for a copy of it.
        is_other = self.is_on_a_hub or original != checkpoint._normalized
        return is_other and not self.is_quantized and self._normalized == original

    @property
    def _normalized(self) -> str:
        return COSMETIC_AFFIX.sub("", self.name.lower().replace("___", ".").replace("_", "-"))

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}" if self.owner else self.name


def _revision_mismatch(
    theirs: ModelName, revision: str | None, base: Base, ours: list[ModelName], warnings: list[str]
) -> list[str]:
    commit = base.commit or (ours[0].revision if ours else None)
    if not revision or revision == UNPINNED or (commit and commit.startswith(revision)):
        return []
    is_same = None
    # The hub is asked only about the operator's repository. A mirror may have saved its own bytes.
    if base.commit and ours and theirs.is_same_repository(ours[0]):
        is_same = have_same_weights(str(ours[0]), revision, base.commit)
    if is_same is None:
        warnings.append(
            f"The adapter names the revision {quoted(revision)} of its base, whose weights could "
            f"not be compared with those of {base.id}. It answers as trained only if they match."
        )
    return [f"the revision {quoted(revision)}, with other weights"] if is_same is False else []


def have_same_weights(repo: str, one: str, other: str) -> bool | None:
    """Compares two revisions of a repository by the hub's hashes, without downloading weights.

    Returns None if the hub does not say, or if their weights are sharded differently.
    """
    these, those = _weight_hashes(repo, one), _weight_hashes(repo, other)
    shared = these.keys() & those.keys()
    return all(these[name] == those[name] for name in shared) if shared else None


def _weight_hashes(repo: str, revision: str) -> dict[str, str]:
    """Returns the hash of each weight file, or nothing if the hub does not give them."""
    from huggingface_hub.hf_api import HfApi, RepoFile  # slow to import

    if not REVISION.fullmatch(revision):
        return {}
    api = HfApi(token=False)  # a tenant chose the revision, so the operator's token stays out
    try:
        # Asked first, since a listing has no time limit and would wait for ever on a silent hub.
        commit = api.model_info(repo, revision=revision, timeout=HUB_TIMEOUT_S).sha
        entries = list(api.list_repo_tree(repo, revision=commit))
    except Exception:  # the client's network errors share no class across its releases
        return {}
    files = (e for e in entries if isinstance(e, RepoFile) and WEIGHT_FILE.fullmatch(e.path))
    # Git's hash of a large file is that of its pointer, which holds the content's own.
    return {file.path: file.blob_id for file in files if file.blob_id.isalnum()}


# config.json

IGNORED_KEYS = re.compile(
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
UNDECLARED_DEFAULTS = {"is_causal": True, "sliding_window": None}
ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
UNSET = object()  # which is not null: the default of a window may be a number
QUANTIZATION_KEYS = ("quant_method", "bits", "group_size", "load_in_4bit", "bnb_4bit_quant_type")
# Releases differ in whether they write these, and the base's weights fit only one value.
FIXED_BY_WEIGHTS = ("head_dim", "attention_bias", "mlp_bias")


def _is_full_config(config: Json) -> bool:
    """Returns whether it is as transformers saves a model's, and no hand-written fragment."""
    text = _text_config(config)
    return bool(text.get("model_type") and {"vocab_size", "hidden_size", "n_embd"} & text.keys())


def quantization_mismatch(theirs: Json, ours: Json) -> str | None:
    """Describes their quantization, if they state one that is not ours.

    A config with none proves nothing, since trainers drop it when they unpack the weights.
    """
    their_scheme, our_scheme = _quantization(theirs), _quantization(ours)
    if their_scheme is None:
        return None
    if our_scheme is not None:
        shared = their_scheme.keys() & our_scheme.keys()
        if all(their_scheme[key] == our_scheme[key] for key in shared):
            return None
    return f"quantization_config {quoted(their_scheme)}"


def settings_mismatch(theirs: Json, ours: Json, model_type: str) -> list[str]:
    """Describes each setting with which their text decoder computes differently from ours.

    `model_type` is that of the base's text decoder.
    """
    their_text, our_text = _text_config(theirs), _text_config(ours)
    their_type = their_text.get("model_type")
    if their_type not in (None, model_type, ours.get("model_type"), our_text.get("model_type")):
        return [_describe_difference("model_type", their_type, model_type)]
    if not _is_full_config(theirs):
        their_text = _overlay(their_text, our_text)
    try:
        if not _differences(_effective_settings(their_text), _effective_settings(our_text)):
            return []
        loaded = (_as_loaded(each, model_type) for each in (their_text, our_text))
        return _differences(*(_effective_settings(each, ROPE_DEFAULTS) for each in loaded))
    except MemoryError:
        raise
    except Exception as error:  # each family checks its values in its own way
        cause = " ".join(str(error).split())
        raise AdapterRefusedError(
            f"{MODEL_CONFIG} is no valid config of a {model_type} model ({quoted(cause)}). Push "
            "the one that the trainer saved, or leave it out."
        ) from error


def _scheme_mismatch(stated: Json, our_config: Json, base: Base) -> str | None:
    """Describes how bitsandbytes' settings differ from those of a 4-bit base."""
    ours = bitsandbytes.Scheme.of(_stated_quantization(our_config), base)
    if ours is None or stated.get("quant_method") != bitsandbytes.METHOD:
        return None
    if (theirs := bitsandbytes.Scheme.of(stated, base)) is None:
        return "8 bits, not 4"
    if theirs.quant_type != ours.quant_type:
        return _describe_difference("bnb_4bit_quant_type", theirs.quant_type, ours.quant_type)
    if theirs.is_nested != ours.is_nested:
        return _describe_difference("bnb_4bit_use_double_quant", theirs.is_nested, ours.is_nested)
    others = (theirs.modules ^ ours.modules) | (theirs.patterns ^ ours.patterns)
    return f"other modules skipped, such as {quoted(min(others))}" if others else None


def _stated_quantization(config: Json) -> Json:
    found = (part.get("quantization_config") for part in (config, _text_config(config)))
    stated = next(filter(None, found), None) or config.get("quantization")  # MLX's
    return stated if isinstance(stated, dict) else {}


def _quantization(config: Json) -> Json | None:
    stated = _stated_quantization(config)
    return {key: stated[key] for key in QUANTIZATION_KEYS if key in stated} if stated else None


def _text_config(config: Json) -> Json:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _overlay(fragment: Json, whole: Json) -> Json:
    """Lays a hand-written fragment over a full config, for whatever it leaves out."""
    replaced = ROPE_KEYS if fragment.keys() & ROPE_KEYS else ()
    return {key: value for key, value in whole.items() if key not in replaced} | fragment


def _as_loaded(config: Json, model_type: str) -> Json:
    """Returns the config with its family's defaults and old keys resolved, and no unused keys."""
    from transformers import CONFIG_MAPPING  # seconds, so only where the two seem to differ

    config_class = CONFIG_MAPPING[model_type]
    loaded = config_class(**{k: v for k, v in config.items() if not _is_loader_option(k)}).to_dict()
    known = {*config_class().to_dict(), *UNDECLARED_DEFAULTS, *FIXED_BY_WEIGHTS}
    return UNDECLARED_DEFAULTS | {key: value for key, value in loaded.items() if key in known}


def _is_loader_option(key: str) -> bool:
    return key.endswith(("dtype", "_implementation", "model_type", "quantization_config"))


def _differences(theirs: Json, ours: Json) -> list[str]:
    ignored = {key for key in FIXED_BY_WEIGHTS if key not in theirs or key not in ours}
    if not theirs.get("tie_word_embeddings", True):  # an untied copy answers as the tied one does
        ignored.add("tie_word_embeddings")
    keys = sorted((theirs.keys() | ours.keys()) - ignored)
    pairs = ((key, theirs.get(key, UNSET), ours.get(key, UNSET)) for key in keys)
    return [_describe_difference(key, a, b) for key, a, b in pairs if (a or None) != (b or None)]


def _effective_settings(config: Json, rope_defaults: Json | None = None) -> Json:
    """Returns the settings that decide answers, in one normal form."""
    rope = _rope_parameters(config)
    unused = set(ROPE_KEYS)
    if not any(map(_depends_on_max_length, rope.values())):
        unused.add("max_position_embeddings")  # which Axolotl raises to its sequence length
    if set(config.get("layer_types") or ()) <= {"full_attention"} and (
        config.get("use_sliding_window") is False
    ):
        unused |= {"sliding_window", "max_window_layers", "layer_types"}
    kept = {k: v for k, v in config.items() if k not in unused and not IGNORED_KEYS.fullmatch(k)}
    for layers, parameters in rope.items():
        whole = (rope_defaults or {}) | parameters
        kept |= {f"RoPE's {key}{layers}": value for key, value in whole.items()}
    return kept


def _rope_parameters(config: Json) -> dict[str, Json]:
    """Returns RoPE's parameters by a label for their layers, which is empty if all are alike."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layers = {f" for {kind}": each for kind, each in stated.items() if isinstance(each, dict)}
    outer = {key: config[key] for key in ROPE_KEYS[2:] if key in config}
    found = {}
    for layers, each in (by_layers or {"": stated}).items():
        parameters = {"rope_type": each.get("type", "default")} | outer | each
        found[layers] = {k: v for k, v in parameters.items() if k != "type" and v is not None}
    return found


def _depends_on_max_length(rope: Json) -> bool:
    if rope["rope_type"] in ("yarn", "longrope", "llama3"):
        return not {"factor", "original_max_position_embeddings"} <= rope.keys()
    return bool(rope["rope_type"] == "dynamic")


def _describe_difference(key: str, theirs: object, ours: object) -> str:
    shown = ("unset" if value is UNSET else quoted(value) for value in (theirs, ours))
    return f"{quoted(key)[1:-1]} {', not '.join(shown)}"
