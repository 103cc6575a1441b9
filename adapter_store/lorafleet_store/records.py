"""The catalog's records. They are stored as JSON, so a new field needs a default."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_serializer
from pydantic_core import to_json

from lorafleet.types import Acceptable, OriginKind
from lorafleet_store.names import NAME, FullName, quoted
from lorafleet_store.option_types import Probability, RepetitionPenalty, Temperature, TopK

MAX_ROLLBACKS = 16  # the length of an alias's history


class Record(BaseModel):
    """An immutable value that is stored or sent as JSON."""

    model_config = ConfigDict(frozen=True)


class Feature(StrEnum):
    """What an adapter may need of an engine, beyond LoRA on the decoder's linear layers."""

    GAIN = "output gains (DoRA)"
    BIAS = "biases"
    EMBEDDING = "LoRA on the embedding"
    HEAD = "LoRA on the head"
    EXPERTS = "LoRA on experts"
    LATENT = "LoRA on latent attention's kv_b_proj"
    REPLACEMENT = "replaced modules"
    ROWS = "replaced or added token rows"
    ACTIVATION = "activation tokens (aLoRA)"
    UNUSED_TOKENS = "unused added tokens"  # which an engine without ROWS leaves out
    CUT_VOCABULARY = "a shortened vocabulary"


# What LoRA on each kind of module needs. A pool's `lora_on` lists these kinds.
FEATURE_OF_FACTORS = {
    "embedding": Feature.EMBEDDING,
    "head": Feature.HEAD,
    "experts": Feature.EXPERTS,
}
LATENT_PROJECTION = "kv_b_proj"  # the layer that expands cached latents to keys and values
VOCABULARY_KINDS = ("embedding", "head")  # the kinds of module that have a row for each token


class Module(Record):
    """A module of a base model that an adapter can change."""

    kind: Literal["linear", "embedding", "head", "experts", "norm", "other"]  # other: only compared
    # [out, in] for a linear layer or head, however the checkpoint stores it; [vocabulary, hidden]
    # for an embedding; [experts, out, in], or [experts, in] for their router; [hidden] for a norm.
    shape: tuple[int, ...]
    has_bias: bool = False
    is_transposed: bool = False  # the checkpoint has its last two axes the other way round

    @property
    def is_stack(self) -> bool:
        """Whether the weight is a stack of matrices, one for each expert."""
        return self.kind == "experts" and len(self.shape) == 3


def _is_unset(value: Any) -> bool:
    """Whether to leave a field out of the JSON, so that adding it changed no existing digest."""
    return value is None or value == {}


# The API's own defaults, which leave a model's probabilities as they are.
NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


class SamplingDefaults(Record):
    """Values for the options that a request leaves unset. None means the API's default."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31)

    def given(self) -> dict[str, Any]:
        """Returns the options that are set."""
        return self.model_dump(exclude_none=True)

    def over(self, defaults: "SamplingDefaults") -> "SamplingDefaults":
        """Returns `defaults`, overridden by the options that are set here."""
        return defaults.model_copy(update=self.given())


MAX_DEFAULT_BYTES = 64 << 10  # of a version's system prompt, and of its variables. Redis holds them
MAX_VARIABLES = 100
MAX_VARIABLE_BYTES = 1 << 20  # in all, as JSON
# The request's own fields set these. The rest would tell transformers what to render, and how.
RESERVED_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "conversations",
    "return_assistant_tokens_mask",
    "tokenize",
}


def _check_template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if reserved := variables.keys() & RESERVED_VARIABLES:
        raise ValueError(f"{min(reserved)} cannot be set as a template's variable. Leave it out")
    if len(variables) > MAX_VARIABLES or len(to_json(variables)) > MAX_VARIABLE_BYTES:
        raise ValueError(
            f"Send at most {MAX_VARIABLES} variables, of {MAX_VARIABLE_BYTES >> 20} MiB in all"
        )
    return variables


TemplateVariables = Annotated[dict[str, Any], AfterValidator(_check_template_variables)]


class Defaults(Record):
    """The request defaults that a push sets for its version. They override the files' own."""

    sampling: SamplingDefaults = SamplingDefaults()
    template_variables: TemplateVariables = {}
    system_prompt: str | None = None  # "": none, though its files have one

    def over(self, defaults: "Defaults") -> "Defaults":
        """Returns `defaults`, overridden by what is set here."""
        variables = defaults.template_variables | self.template_variables
        prompt = defaults.system_prompt if self.system_prompt is None else self.system_prompt
        return Defaults(
            sampling=self.sampling.over(defaults.sampling),
            template_variables=dict(sorted(variables.items())),  # one digest, whatever their order
            system_prompt=prompt,
        )


MAX_AGE = timedelta(days=36_500)  # well within what protobuf can return
MAX_LABELS = 16
MAX_LABEL_LENGTH = 256  # of a value


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    if len(labels) > MAX_LABELS:
        raise ValueError(f"Send at most {MAX_LABELS} labels")
    for key, value in labels.items():
        if not re.fullmatch(NAME, key):
            raise ValueError(
                f"{quoted(key)} cannot be a label's key. Use up to 64 letters, digits, dots, "
                "hyphens and underscores, starting with a letter or a digit"
            )
        if len(value) > MAX_LABEL_LENGTH:
            raise ValueError(f"The label {key} has over {MAX_LABEL_LENGTH} characters. Shorten it")
    return dict(sorted(labels.items()))


Labels = Annotated[dict[str, str], AfterValidator(_check_labels)]


class Retention(Record):
    """Which of an adapter's versions outlast a pruning. One stays if any field keeps it."""

    keep_last: int | None = Field(None, ge=1, lt=2**31)
    keep_every: int | None = Field(None, ge=1, lt=2**31)  # by their numbers
    keep_for: timedelta | None = Field(None, ge=timedelta(), le=MAX_AGE)

    @property
    def keeps_all(self) -> bool:
        return self == Retention()

    def candidates(
        self, numbers: Collection[int], aliases: Iterable["Alias"], pinned: Collection[int]
    ) -> list[int]:
        """Returns the versions that go once they are old enough, oldest first.

        It spares the newest, the pinned ones, and any that an alias points at or would point at
        after one rollback.
        """
        if self.keeps_all:
            return []
        spared = {*pinned, *sorted(numbers)[-(self.keep_last or 1) :]}
        for alias in aliases:
            spared.update(alias.weights, alias.history[-1:])
        if self.keep_every:
            spared.update(number for number in numbers if number % self.keep_every == 0)
        return sorted(set(numbers) - spared)

    def is_old_enough(self, version: "Version") -> bool:
        return self.keep_for is None or datetime.now(UTC) - version.created >= self.keep_for


class PushOptions(Record):
    """The options of a push."""

    accept: tuple[Acceptable, ...] = ()
    defaults: Defaults = Defaults()
    labels: Labels = {}
    retention: Retention | None = None  # None: the adapter's rule stays as it is
    from_memory: bool = False  # its files are not kept
    vocab_size: int = 0  # of the trainer's model, if the push states it


class TextFormat(Record):
    """A model's tokenizer, chat template, stop tokens and request defaults."""

    tokenizer: str  # digest of the blob that holds its tokenizer.json
    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    stop_token_ids: tuple[int, ...]
    # A version's override its base's. A base has None only if an earlier release pinned it.
    sampling: SamplingDefaults | None = Field(None, exclude_if=_is_unset)
    # A request's `chat_template_kwargs` override these.
    template_variables: TemplateVariables = Field({}, exclude_if=_is_unset)
    system_prompt: str | None = Field(None, exclude_if=_is_unset)  # for a chat that has none


TokenizerChoice = Literal["transformers", "file"]  # the rebuilt one, or tokenizer.json as it stands


class Base(Record):
    """A base model, pinned so that its adapters always meet the same weights."""

    id: str
    commit: str | None  # None for a folder
    fingerprint: str  # of the weights and the configuration
    architecture: str
    context_length: int
    vocab_size: int
    num_tokens: int | None = None  # the tokenizer's. The vocabulary may be padded beyond them
    num_heads: int = 1
    num_kv_heads: int = 1
    model_type: str = ""  # of the text decoder, as in config.json
    is_tied: bool = False  # the head shares the embedding's weight
    quantization: str | None = None  # the checkpoint's own method
    modules: dict[str, Module]  # by transformers' module path
    text: TextFormat
    tokenizer_from: TokenizerChoice = "transformers"


class Content(Record):
    """An adapter in canonical form: all that is needed to route to it and to fetch it."""

    tenant: str
    base: str
    digest: str  # SHA-256 of the canonical file, which is also its blob's name; derived, for a mix
    size_bytes: int
    rank: int  # the largest among its modules
    features: frozenset[Feature] = frozenset()
    text: TextFormat | None = None  # None: the base's
    vocab_size: int | None = None  # with its added tokens. None: the base's
    mix: tuple[tuple[str, float], ...] = ()  # digests and scales, if it is not stored but built

    @field_serializer("features")
    def _sorted_features(self, features: frozenset[Feature]) -> list[Feature]:
        return sorted(features)

    @property
    def parts(self) -> tuple[str, ...]:
        """The digests of the blobs that a replica builds it from."""
        return tuple(digest for digest, _ in self.mix) or (self.digest,)

    def for_replicas(self) -> "Content":
        """Returns a copy without the text format, which may be long and is of no use to them."""
        return self.model_copy(update={"text": None})


class Origin(Record):
    """What a version was made from, kept so that it can be converted again after a bug fix."""

    files: dict[str, str]  # pushed path -> blob digest. Empty for a merge, or a push from memory
    intake_version: int
    uri: str | None = None
    recipe: str | None = None  # of a merge, for people to read
    from_memory: bool = False
    discarded_bytes: int = 0  # of the files of a push from memory
    actor: str = ""  # the key that made it. Empty if an earlier release stored it

    @property
    def kind(self) -> OriginKind:
        if self.recipe:
            return "merge"
        return "uri" if self.uri else "memory" if self.from_memory else "upload"


class Version(Record):
    """One immutable, numbered version of an adapter."""

    name: str
    number: int
    content: Content
    origin: Origin
    blobs: dict[str, int]  # digest -> bytes, of all that it keeps in its tenant's area
    warnings: tuple[str, ...] = ()
    other_base: str = ""  # how its trainer's base differs from ours, if its push accepted that
    labels: dict[str, str] = {}
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def pushed_bytes(self) -> int:
        """The most that a push which only repeats this version may need to upload."""
        return sum(self.blobs.values()) + self.origin.discarded_bytes

    @property
    def full_name(self) -> FullName:
        return FullName(self.content.tenant, self.name, self.number)


class Alias(Record):
    """A movable name for one version, or for a traffic split between several."""

    weights: dict[int, float]  # version number -> its share of the requests
    history: tuple[int, ...] = ()  # where rollbacks go, the next one last

    @classmethod
    def after(cls, old: "Alias | None", weights: Mapping[int, float]) -> "Alias":
        """Returns the alias `old`, moved to `weights` and with its rollback history updated.

        A split is a step in a rollout, so a rollback never returns to one.
        """
        new, history = cls(weights=dict(sorted(weights.items()))), old.history if old else ()
        if old and len(old.weights) == 1:
            # A split that hands the lead back to an older version makes a canary of the newer.
            fallback = min(old.main, new.main) if old.main in weights else old.main
            history = (*(number for number in history if number != fallback), fallback)
        history = tuple(number for number in history if [number] != list(weights))
        return cls(weights=new.weights, history=history[-MAX_ROLLBACKS:])

    @property
    def main(self) -> int:
        """The version with the largest share. Of equals, the oldest."""
        return max(self.weights, key=self.weights.__getitem__)

    def without(self, pruned: Collection[int]) -> "Alias":
        """Returns a copy whose history leaves out the pruned versions."""
        history = tuple(number for number in self.history if number not in pruned)
        return Alias(weights=self.weights, history=history)

    def __str__(self) -> str:
        if len(self.weights) == 1:
            return str(self.main)
        return " + ".join(f"{n} ({100 * share:.3g}%)" for n, share in self.weights.items())


class Push(Record):
    """The state of the latest push to a name."""

    name: str
    state: Literal["running", "succeeded", "failed"]
    version: int | None = None
    error: str | None = None
