"""PEFT's adapter_config.json, which gives each module's scale and names the LoRA variant."""

import math
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Annotated, Any, NamedTuple

from pydantic import Field, FiniteFloat, StrictBool, ValidationError

from adapter_store.formats.messages import SAVE_WITH_PEFT, quoted, unsupported
from adapter_store.formats.upload import Upload
from adapter_store.records import Record
from lorafleet.errors import AdapterRefusedError

PATTERN_TIME_LIMIT_S = 3  # of CPU time, so that a busy machine refuses nothing

# Several of these leave tensors that look like plain LoRA, so only the config gives them away.
VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "LoRA biases",
    "trainable_token_indices": "trainable tokens",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on parameters, such as experts",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "enable_lora": "the merged layers of PEFT 0.2",
}
INITS_THAT_KEEP_THE_BASE = {"true", "false", "gaussian", "orthogonal", "mica", "nora", "eva"}
INITS_THAT_CHANGE_THE_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
}
CONVERT = (
    "It was trained against changed base weights. Save it with "
    "save_pretrained(path_initial_model_for_weight_conversion=...), which makes it plain LoRA."
)
# These either matter only in training or say what the tensors say better.
KEYS_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "merge_weights"),
    *("lora_dropout", "runtime_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("init_lora_weights", "eva_config", "corda_config", "astra_config", "loftq_config"),
    *("lora_ga_config", "velora_config", "monteclora_config"),
}

Rank = Annotated[int, Field(gt=0, lt=2**31)]


class Scaling(NamedTuple):
    rank: int
    scale: float


class Config(Record):
    r: Rank = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: StrictBool | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    base_model_name_or_path: str | None = None


def read_config(upload: Upload, folder: PurePosixPath) -> Config:
    file = folder / "adapter_config.json"
    if file not in upload.files:
        raise AdapterRefusedError(
            f"There is no adapter_config.json beside the weights to give their scale. "
            f"{SAVE_WITH_PEFT}"
        )
    settings = upload.read_json(file)
    _require_lora(settings)
    _require_plain(settings)
    if folder.name in ("pissa_init", "pissa_backup"):  # LLaMA-Factory's: only the name tells
        raise unsupported("PiSSA", f"the folder {folder.name}", "Push pissa_converted instead.")
    known = {*KEYS_WITHOUT_EFFECT, *Config.model_fields}
    if unknown := sorted(key for key, value in settings.items() if value and key not in known):
        upload.warnings.append(
            f"Unknown keys in adapter_config.json were ignored: {quoted(unknown)}."
        )
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise AdapterRefusedError(
            f"In adapter_config.json, {problem['loc'][0]} holds {quoted(problem['input'])}. "
            f"{problem['msg']}."
        ) from error


def scalings(config: Config, saved_paths: Iterable[str], upload: Upload) -> dict[str, Scaling]:
    """Each module's rank and scale. Call it on the main thread, where a signal can stop a regex."""
    found = {}
    overlap = None
    with _pattern_time_limit():
        rank_patterns = _compile(config.rank_pattern)
        alpha_patterns = _compile(config.alpha_pattern)
        for path in saved_paths:
            ranks = _matches(rank_patterns, path) or [config.r]
            alphas = _matches(alpha_patterns, path) or [config.lora_alpha]
            divisor = math.sqrt(ranks[0]) if config.use_rslora else ranks[0]
            found[path] = Scaling(ranks[0], alphas[0] / divisor)
            if len(set(alphas)) > 1:  # a wrongly chosen rank would show in the tensors
                overlap = path
    if overlap:
        upload.warnings.append(
            f"Several keys of alpha_pattern match {quoted(overlap)}, and the first applies. Older "
            "PEFT releases sort the keys on saving: check that this is the order of training."
        )
    return found


def _require_lora(settings: dict[str, Any]) -> None:
    if "lora_parameters" in settings or "fine_tune_type" in settings:
        raise unsupported("the MLX format", "its adapter_config.json", SAVE_WITH_PEFT)
    if "peft_type" not in settings:
        raise AdapterRefusedError(
            f"adapter_config.json has no peft_type, so it is not PEFT's. {SAVE_WITH_PEFT}"
        )
    if settings["peft_type"] != "LORA":
        evidence = f"peft_type is {quoted(settings['peft_type'])}, not 'LORA'"
        raise unsupported("a method other than LoRA", evidence)


def _require_plain(settings: dict[str, Any]) -> None:
    for key, feature in VARIANTS.items():
        if settings.get(key):
            raise unsupported(feature, f"{key} in adapter_config.json")
    init = str(settings.get("init_lora_weights") or False).lower()
    evidence = f"init_lora_weights is {quoted(init)}"
    for prefix, feature in INITS_THAT_CHANGE_THE_BASE.items():
        if init.startswith(prefix):
            raise unsupported(feature, evidence, CONVERT)
    if init not in INITS_THAT_KEEP_THE_BASE:
        raise unsupported("LoftQ" if init == "loftq" else "an unknown initialisation", evidence)


def _matches(patterns: list[tuple[re.Pattern[str], Any]], path: str) -> list[Any]:
    return [value for pattern, value in patterns if pattern.match(path)]


def _compile(patterns: dict[str, Any] | None) -> list[tuple[re.Pattern[str], Any]]:
    try:
        return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in (patterns or {}).items()]
    except (re.error, OverflowError, RecursionError) as error:
        raise AdapterRefusedError(
            "A key of rank_pattern or alpha_pattern is not a valid regular expression "
            f"({quoted(str(error))}). Mend it in adapter_config.json."
        ) from error


@contextmanager
def _pattern_time_limit() -> Iterator[None]:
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
