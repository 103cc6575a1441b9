"""Builds a GGUF model's tokenizer, chat template and defaults as transformers would save them.

A file has the vocabulary, and only a name for how text is split. So unknown names are refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Annotated, Any

from gguf import TokenType
from pydantic import Field
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from lorafleet_deployments.models.gguf.header import DamagedFileError, UnsupportedFileError
from lorafleet_deployments.models.gguf.model import GgufModel
from lorafleet_store.names import quoted

SPACE = "▁"  # as SentencePiece writes it
SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # to llama.cpp's
# A file names one stop token, where a model may have several. llama.cpp too knows these by name.
STOP_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|return|>", "<|call|>"),
}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _pattern(words: tuple[str, ...], digits: str, after_signs: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*words, rf"\p{{N}}{digits}", signs, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer treats text before it merges."""

    pattern: str | None = None  # None: GPT-2's
    splits_digits: bool = False
    composes: bool = False  # to Unicode's NFC
    takes_whole_words: bool = False  # if they are in the vocabulary, whatever the merges say
    adds_bos: bool = False  # unless the file says


_GPT_4 = _pattern(_WORDS, "{1,3}")
_GPT_4O = _pattern(tuple(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), "{1,3}", "/")
_TEKKEN = _pattern(_CASED_WORDS, "", "/")
# By the file's tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting(),
        "smollm starcoder refact": Splitting(splits_digits=True),
        "dbrx": Splitting(_GPT_4),
        "smaug-bpe": Splitting(_GPT_4, takes_whole_words=True),
        "llama-bpe llama3 llama-v3 lfm2": Splitting(_GPT_4, takes_whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen": Splitting(_pattern(_WORDS, ""), composes=True),
        "gpt-4o": Splitting(_GPT_4O, takes_whole_words=True),
        "tekken pixtral": Splitting(_TEKKEN, takes_whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


class Vocabulary:
    """A model's tokens, and what its files say about text."""

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self._kind = self._get("model", str)
        if self._kind not in ("gpt2", "llama"):
            raise model.unsupported("tokenizer.ggml.model")
        tokens = self._get("tokens", list[str])
        types = self._get("token_type", list[int], [TokenType.NORMAL] * len(tokens))
        if len(types) != len(tokens):
            raise DamagedFileError("its tokens and their types differ in number")
        # The converter fills up the embedding's spare rows, which an adapter may use for its own.
        while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            del tokens[-1], types[-1]
        self._tokens: list[str] = tokens
        self._types: list[int] = types
        if self._kind == "llama":
            self._tokens = [token.replace(" ", SPACE) for token in tokens]
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        if len(self._ids) < len(tokens):
            raise UnsupportedFileError("its vocabulary has a token twice")

    def __len__(self) -> int:
        return len(self._tokens)

    def special_ids(self) -> dict[str, int | None]:
        """Returns the entries of a config.json."""
        return {
            f"{name}_token_id": self._id(SPECIAL_TOKENS[name]) for name in ("bos", "eos", "pad")
        }

    def tokenizer(self) -> Tokenizer:
        """Returns what a tokenizer.json holds."""
        tokenizer, adds_bos = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        tokenizer.add_tokens(
            [
                AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
                for token, kind in zip(self._tokens, self._types, strict=True)
                if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
            ]
        )
        ends = {
            end: number
            for end, default in (("bos", adds_bos), ("eos", False))
            if self._get(f"add_{end}_token", bool, default)
            and (number := self._id(end)) is not None
        }
        if ends:
            named = [{"id": e, "ids": [n], "tokens": [self._tokens[n]]} for e, n in ends.items()]
            pieces = ["bos"] * ("bos" in ends) + ["$A"] + ["eos"] * ("eos" in ends)
            tokenizer.post_processor = TemplateProcessing(single=pieces, special_tokens=named)
        return tokenizer

    def tokenizer_config(self) -> dict[str, Any]:
        """Returns a tokenizer_config.json."""
        ids = {f"{name}_token": self._id(key) for name, key in SPECIAL_TOKENS.items()}
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        templates = [
            {"name": name, "template": template}
            for name, key in keys.items()
            if (template := self._model.get(key, str, None))
        ]
        is_plain = [each["name"] for each in templates] == ["default"]
        return {
            "tokenizer_class": "TokenizersBackend",
            "chat_template": templates[0]["template"] if is_plain else templates or None,
            **{name: None if n is None else self._tokens[n] for name, n in ids.items()},
        }

    def generation_config(self) -> dict[str, Any]:
        """Returns a generation_config.json."""
        named = (self._ids[token] for token in STOP_TOKENS & self._ids.keys())
        stops = {number for number in named if self._types[number] == TokenType.CONTROL}
        stops |= {n for key in ("eos", "eot", "eom") if (n := self._id(key)) is not None}
        sampling = {
            name: value
            for name, key in SAMPLING_KEYS.items()
            if (value := self._model.get(f"general.sampling.{key}", int | float, None)) is not None
        }
        return {"eos_token_id": sorted(stops), "do_sample": True} | sampling

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        if not (splitting := SPLITTINGS.get(name := self._get("pre", str, "default"))):
            raise UnsupportedFileError(
                f"its tokenizer splits text as {quoted(name)}, and only these are known: "
                f"{', '.join(SPLITTINGS)}"
            )
        merges = [tuple(merge.split(" ")) for merge in self._get("merges", list[str])]
        for merge in merges:
            if len(merge) != 2 or not all(each in self._ids for each in (*merge, "".join(merge))):
                raise DamagedFileError(f"its vocabulary cannot merge {quoted(' '.join(merge))}")
        tokenizer = Tokenizer(BPE(self._ids, merges, ignore_merges=splitting.takes_whole_words))
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * splitting.splits_digits
        if splitting.pattern:
            steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(False, use_regex=not splitting.pattern))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps) if len(steps) > 1 else steps[0]
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        """As in transformers, where trainers get theirs: a space is added only at the start."""
        unknown = self._id("unknown")
        options = {"unk_token": self._tokens[unknown]} if unknown is not None else {}
        merges = [(left, right) for *_, left, right in sorted(self._scored_merges(), reverse=True)]
        tokenizer = Tokenizer(BPE(self._ids, merges, fuse_unk=True, byte_fallback=True, **options))
        adds_space = self._get("add_space_prefix", bool, True)
        scheme = "first" if adds_space else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
        return tokenizer, True

    def _scored_merges(self) -> Iterator[tuple[float, int, int, str, str]]:
        """SentencePiece joins any two neighbours that make a token, the best score first."""
        if len(scores := self._get("scores", list[float])) < len(self):
            raise DamagedFileError("some of its tokens have no score")
        for token, kind, score in zip(self._tokens, self._types, scores, strict=False):
            if kind not in (TokenType.NORMAL, TokenType.USER_DEFINED):
                continue
            # Such as Gemma's runs of spaces. They come first, and the converter loses their scores.
            rank = inf if kind == TokenType.USER_DEFINED else score
            for cut in range(1, len(token)):
                if (left := token[:cut]) in self._ids and (right := token[cut:]) in self._ids:
                    yield rank, len(left), len(right), left, right

    def _id(self, name: str) -> int | None:
        number: int | None = self._get(f"{name}_token_id", Annotated[int, Field(ge=0)], None)
        if name == "padding" and (number or 0) >= len(self):  # a spare row, which has no text
            return None
        if number is not None and number >= len(self):
            raise DamagedFileError(f"its {name} token, {number}, is not in its vocabulary")
        return number

    def _get(self, key: str, *arguments: Any) -> Any:
        return self._model.get(f"tokenizer.ggml.{key}", *arguments)
