"""What a trainer's name for a model tells: its repository, its revision and its precision."""

import re
from dataclasses import dataclass

MAX_LENGTH = 400  # only a name's end matters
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
DECORATION = re.compile(r"^meta-(?=llama)|-(hf|ms|mlx|bf16|fp?16|fp?32|safetensors|sharded)(?=-|$)")
QUANTIZED = re.compile(
    r"(^|[-.])(bnb|gptq|awq|gguf|hqq|aqlm|exl\d|quantized|[1-8]-?bits?|[\d.]+bpw|int[2-8]"
    r"|(mx|nv)?fp[468]|nf4|w\da\d+|q[2-8]-[01k](?!.*unquantized))(?=[-.]|$)"
)


@dataclass(frozen=True)
class ModelName:
    name: str  # of the repository, or the last part of a path
    owner: str | None = None  # None for a folder
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        path = text.strip()[-MAX_LENGTH:].replace("\\", "/").rstrip("/")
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
        return bool(QUANTIZED.search(self._plain))

    def is_same_repository(self, other: "ModelName") -> bool:
        return str(self).lower() == str(other).lower()

    def is_same_model(self, other: "ModelName") -> bool:
        """A mirror keeps the weights, but each owner's quantization is its own."""
        if self.is_quantized and self.owner and other.owner:
            return self.is_same_repository(other)
        return self._plain == other._plain

    @property
    def _plain(self) -> str:
        return DECORATION.sub("", self.name.lower().replace("___", ".").replace("_", "-"))

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}" if self.owner else self.name
