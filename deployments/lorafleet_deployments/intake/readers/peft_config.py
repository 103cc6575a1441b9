"""Reads PEFT's adapter_config.json, which gives each module's scale and names the LoRA variant."""

import math
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, StrictBool, ValidationError

from lorafleet.adapter_files import ADAPTER_CONFIG, PISSA_UNCONVERTED
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import ResidualInit
from lorafleet_deployments.intake.readers.config import Scale, error_message
from lorafleet_deployments.intake.refusals import SAME_CONFIG, SAVE_WITH_PEFT, unsupported
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_store.names import quoted
from lorafleet_store.records import Record

# These leave tensors with plain LoRA's names, so only the config gives them away.
REFUSED_VARIANTS = {
    "layer_replication": "layer replication",
    "arrow_config": "Arrow routing",
    "use_mora": "MoRA",  # a fork of PEFT, which Axolotl can train with
}
# What was trained for these would still write text, but none that its trainer ever saw.
REFUSED_TASKS = {
    "FEATURE_EXTRACTION": "the hidden states as embeddings",
    "SEQ_CLS": "a classifier head",
    "TOKEN_CLS": "a classifier head for each token",
    "QUESTION_ANS": "a head that marks spans",
}
INITS_THAT_KEEP_THE_BASE = {"true", "false", "gaussian", "orthogonal", "mica", "nora", "eva"}
RESIDUAL_INITS = {"pissa": ResidualInit.PISSA, "olora": ResidualInit.OLORA}
# What these take out of the base depends on an unsaved seed, or on the training data.
UNREPEATABLE_INITS = {
    "pissa_niter": "PiSSA with a randomised SVD",
    "corda": "CorDA",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
}
CONVERT_TO_LORA = (
    "It was trained against changed base weights. Save it with "
    "save_pretrained(path_initial_model_for_weight_conversion=...), which makes it plain LoRA."
)
# These either matter only in training or say what the tensors say better.
KEYS_WITHOUT_EFFECT = {
    *("peft_type", "task_type", "inference_mode", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "ensure_weight_tying", "fan_in_fan_out", "merge_weights"),
    *("lora_dropout", "runtime_config", "megatron_config", "megatron_core"),
    *("eva_config", "corda_config", "astra_config", "loftq_config"),
    *("lora_ga_config", "velora_config", "monteclora_config"),
}

PositiveInt32 = Annotated[int, Field(gt=0, lt=2**31)]
TokenIds = tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]


class BdLoraConfig(Record):
    """BD-LoRA's settings: which modules have a block-diagonal factor."""

    target_modules_bd_a: tuple[str, ...] | None = None
    target_modules_bd_b: tuple[str, ...] | None = None
    nblocks: PositiveInt32 = 1


class PeftConfig(Record):
    """The settings of PEFT's LoraConfig that affect an adapter's answers."""

    model_config = ConfigDict(extra="allow")

    peft_version: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt32 = 8
    lora_alpha: Scale = 8
    use_rslora: StrictBool | None = None
    rank_pattern: dict[str, PositiveInt32] | None = None
    alpha_pattern: dict[str, Scale] | None = None
    init_lora_weights: StrictBool | str | None = None
    use_dora: StrictBool | None = None
    use_qalora: StrictBool | None = None
    qalora_group_size: PositiveInt32 = 16
    use_bdlora: BdLoraConfig | None = None
    kasa_config: dict[str, Any] | None = None
    enable_lora: tuple[bool, ...] | None = None  # PEFT 0.2's
    modules_to_save: tuple[str, ...] | str | None = None
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None
    alora_invocation_tokens: Annotated[TokenIds, Field(max_length=4096)] | None = None
    target_parameters: tuple[str, ...] | None = None
    # Unsloth notes its layout of experts in any of these.
    auto_mapping: dict[str, Any] | None = None
    lora_b_layout: str | None = Field(None, alias="lora_B_layout")
    unsloth_fused_expert_lora: dict[str, Any] | None = None

    @property
    def init(self) -> str:
        """init_lora_weights, as a string in lower case."""
        return str(self.init_lora_weights or False).lower()

    @property
    def is_from_unsloth(self) -> bool:
        return bool((self.auto_mapping or {}).get("unsloth_fixed"))

    @property
    def residual_init(self) -> ResidualInit | None:
        return RESIDUAL_INITS.get(self.init) if self.kasa_config is None else ResidualInit.KASA


def read_config(upload: UploadedFiles, folder: PurePosixPath) -> PeftConfig:
    """Returns the folder's config. Refuses a variant that cannot be served exactly."""
    file = folder / ADAPTER_CONFIG
    if file not in upload.files:
        raise AdapterRefusedError(
            f"There is no adapter_config.json beside the weights to give their scale. "
            f"{SAVE_WITH_PEFT}"
        )
    settings = upload.read_json(file)
    _require_lora(settings)
    if folder.name in PISSA_UNCONVERTED:  # LLaMA-Factory's: only the name tells
        raise unsupported("PiSSA", f"the folder {folder.name}", "Push pissa_converted instead.")
    try:
        config = PeftConfig.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        key = "".join(map(str, problem["loc"][:1])) or "a key"
        raise AdapterRefusedError(
            f"In {ADAPTER_CONFIG}, {key} holds {quoted(problem['input'])}. "
            f"{error_message(problem)}. {SAME_CONFIG}"
        ) from error
    others = (config.model_extra or {}).keys() - KEYS_WITHOUT_EFFECT
    if unknown := sorted(filter(settings.get, others)):
        upload.warnings.append(f"Unknown keys in {ADAPTER_CONFIG} were ignored: {quoted(unknown)}.")
    _require_repeatable_init(config)
    return config


def _require_lora(settings: dict[str, Any]) -> None:
    """Refuses other methods than LoRA, and its variants and tasks that are not served."""
    if not settings.get("peft_type"):
        raise AdapterRefusedError(
            f"adapter_config.json has no peft_type, so it is not PEFT's. {SAVE_WITH_PEFT}"
        )
    if str(settings["peft_type"]).upper() != "LORA":
        evidence = f"peft_type is {quoted(settings['peft_type'])}, not 'LORA'"
        raise unsupported("a method other than LoRA", evidence)
    if settings.get("invocation_string") and not settings.get("alora_invocation_tokens"):
        remedy = "Set alora_invocation_tokens to that string's token ids."
        raise unsupported("aLoRA", "invocation_string in adapter_config.json", remedy)
    if (task := str(settings.get("task_type")).upper()) in REFUSED_TASKS:
        remedy = "Only text generation is served. If it was trained for that, set it to CAUSAL_LM."
        raise unsupported(REFUSED_TASKS[task], f"task_type is {task} in {ADAPTER_CONFIG}", remedy)
    for key, feature in REFUSED_VARIANTS.items():
        if settings.get(key):
            raise unsupported(feature, f"{key} in adapter_config.json")


def _require_repeatable_init(config: PeftConfig) -> None:
    """Refuses an initialisation whose change to the base cannot be computed again."""
    evidence = f"init_lora_weights is {quoted(config.init)}"
    for prefix, feature in UNREPEATABLE_INITS.items():
        if config.init.startswith(prefix):
            raise unsupported(feature, evidence, CONVERT_TO_LORA)
    if config.init == "pissa" and config.is_from_unsloth:  # it swaps PEFT's exact SVD for its own
        raise unsupported("Unsloth's PiSSA, with a randomised SVD", evidence, CONVERT_TO_LORA)
    if config.init in RESIDUAL_INITS:
        if config.kasa_config is not None:
            raise unsupported(f"KaSA on top of {RESIDUAL_INITS[config.init]}", evidence)
    elif config.init not in INITS_THAT_KEEP_THE_BASE:
        feature = "LoftQ" if config.init == "loftq" else "an unknown initialisation"
        raise unsupported(feature, evidence)


# Each module's rank and scale


PATTERN_TIME_LIMIT_S = 3  # of CPU time, so that a busy machine refuses nothing


class LoraScaling(NamedTuple):
    """One module's rank, and the factor that its update is multiplied by."""

    rank: int
    scale: float


def resolve_scaling(
    config: PeftConfig, saved_paths: Iterable[str], warnings: list[str]
) -> dict[str, LoraScaling]:
    """Returns each module's rank and scale, by PEFT's rules for rank_pattern and alpha_pattern.

    Call it on the main thread, where a signal can stop a regex.
    """
    found = {}
    overlap = None
    with _pattern_time_limit():
        rank_patterns = _compile_patterns(config.rank_pattern)
        alpha_patterns = _compile_patterns(config.alpha_pattern)
        for path in saved_paths:
            ranks = _matching_values(rank_patterns, path) or [config.r]
            alphas = _matching_values(alpha_patterns, path) or [config.lora_alpha]
            divisor = math.sqrt(ranks[0]) if config.use_rslora else ranks[0]
            found[path] = LoraScaling(ranks[0], alphas[0] / divisor)
            if len(set(alphas)) > 1:  # a wrongly chosen rank would show in the tensors
                overlap = path
    if overlap:
        warnings.append(
            f"Several keys of alpha_pattern match {quoted(overlap)}, and the first applies. Older "
            "PEFT releases sort the keys on saving: check that this is the order of training."
        )
    return found


def _matching_values(patterns: list[tuple[re.Pattern[str], Any]], path: str) -> list[Any]:
    """Returns the values of the patterns that match a path, in order."""
    return [value for pattern, value in patterns if pattern.match(path)]


def _compile_patterns(patterns: dict[str, Any] | None) -> list[tuple[re.Pattern[str], Any]]:
    try:
        return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in (patterns or {}).items()]
    except (re.error, OverflowError, RecursionError) as error:
        raise AdapterRefusedError(
            "A key of rank_pattern or alpha_pattern is not a valid regular expression "
            f"({quoted(str(error))}). Mend it in adapter_config.json."
        ) from error


@contextmanager
def _pattern_time_limit() -> Iterator[None]:
    """Refuses the adapter if its regular expressions use too much CPU time."""

    def refuse(*_: object) -> None:
        raise AdapterRefusedError(
            f"Matching rank_pattern and alpha_pattern took over {PATTERN_TIME_LIMIT_S} s. "
            "Use plain module names as their keys."
        )

    previous = signal.signal(signal.SIGVTALRM, refuse)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATTERN_TIME_LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
