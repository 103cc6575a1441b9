"""The reference for `lorafleet verify`: an adapter run by PEFT and transformers alone.

It must share no code with intake, the gateway or the engines, or their bugs would cancel out.
"""

import json
import logging
import os
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, LoraModel, PeftModel, load_peft_weights
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)
from transformers.utils.import_utils import is_bitsandbytes_available
from transformers.utils.logging import disable_progress_bar
from transformers.utils.quantization_config import Mxfp4Config

from lorafleet import Defaults, Generation, Message, Model
from lorafleet.adapter_files import find_weights, run_folders
from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.environment import NO_HUB_KERNEL
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.engines.builtin.quantized_tensor import widen
from lorafleet_deployments.models.describe import auto_class
from lorafleet_deployments.models.gguf.source import linked_files

logger = logging.getLogger(__name__)

# Settings that choose another search, length or form of output. All others apply as saved.
IGNORED_SETTINGS = {
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_beams", "early_stopping", "length_penalty"),
    *("max_length", "max_new_tokens", "max_time", "num_return_sequences"),
    "prompt_lookup_num_tokens",
    *("return_dict_in_generate", "use_cache", "cache_implementation", "cache_config"),
}

VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"}
FLOAT32_TOLERANCE = 1e-3
TOKENIZER_CONFIG_FILES = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
TEMPLATE_FILES = (
    "chat_template.jinja",
    "tokenizer_config.json",
    "chat_template.json",
)  # best first

Prompt = str | list[Message]

GENERATION_CONFIG = "generation_config.json"
THINKING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
LAST_WORD = "Goodbye"


class PulledVersion:
    """A version's files on this machine: as they were pushed, and as the fleet exports them."""

    def __init__(self, model: Model, scratch: Path) -> None:
        self._model = model
        self._scratch = scratch
        root, files = scratch / "original", []
        with suppress(InvalidRequestError):  # a merge or a push from memory has none
            files = [PurePosixPath(file.relative_to(root)) for file in model.pull(root, "original")]
        weights = find_weights(files)
        # The weights' own folder, and then those where a trainer leaves the rest.
        self.original = [root / each for each in run_folders(weights.parent)] if weights else []

    @cached_property
    def export(self) -> Path:
        self._model.pull(self._scratch / "export", "peft")
        return self._scratch / "export"


@dataclass(frozen=True)
class LogprobSample:
    """One of the fleet's answers, with its log-probabilities."""

    prompt: list[int]
    answer: list[int]
    top: list[dict[int, float]]  # at each token of the answer: id -> log-probability
    vocab_size: int | None = None  # to compare over only the first so many tokens

    @property
    def logprobs(self) -> list[float]:
        return [logprob for top in self.top for logprob in top.values()]


def max_abs_error(found: Sequence[float], expected: Sequence[float]) -> float:
    """Return the largest difference between two lists. A NaN counts as infinite."""
    errors = (torch.tensor(found) - torch.tensor(expected)).abs()
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


class ReferenceModel:
    """The base and the adapter, loaded by PEFT."""

    def __init__(self, base: Path, adapter: Path, loaded_from: str, loader: Any = None) -> None:
        """`loader` is one of transformers' auto classes, if not the one that the fleet uses."""
        self._loader = loader or auto_class(_read_config(base))
        self.loaded_from = loaded_from
        self._base = base
        self._adapter = adapter
        self._model = self._load("float32")
        self.vocab_size: int = self._model.config.get_text_config().vocab_size

    @classmethod
    def of(cls, pulled: PulledVersion, base: Path) -> "ReferenceModel":
        """Load the pushed files if PEFT can, since only that checks intake too, else the export."""
        disable_progress_bar()
        os.environ.update(NO_HUB_KERNEL)
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it would miss that kernel
        if _stated_quantization(base).get("load_in_4bit") and not is_bitsandbytes_available():
            raise InvalidRequestError(
                "transformers needs bitsandbytes to load this base. Run `pip install bitsandbytes`."
            )
        config = _read_config(base)
        loaders = {auto_class(config): None}  # as an ordered set
        # Qwen3.5 loads with its towers or without, and an adapter's keys fit only one of those.
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loaders[AutoModelForImageTextToText] = None
        if pulled.original and (pulled.original[0] / "adapter_config.json").is_file():
            for loader in loaders:
                try:
                    return cls(base, pulled.original[0], "the files as they were pushed", loader)
                except Exception as error:  # PEFT raises anything at another format's files
                    logger.debug("PEFT could not load the original: %r", error)
        return cls(base, pulled.export, "the fleet's export, so intake itself is not checked")

    def generate(
        self, found: Generation, settings: dict[str, Any], tokenizer: Any, limit: int, tie: float
    ) -> tuple[list[int], int]:
        """Generate greedily from the prompt of `found`.

        Returns the token ids, and how many near-ties were broken in the fleet's favour.
        """
        prompt = torch.tensor([found.prompt_token_ids])
        # A penalty stretches the scores, and their errors with them.
        penalty = settings.get("repetition_penalty") or 1
        tie_breaker = _TieBreaker(prompt.shape[1], found.token_ids, tie * max(penalty, 1 / penalty))
        known = GenerationConfig().to_dict().keys() - IGNORED_SETTINGS
        chosen = {name: value for name, value in settings.items() if name in known}
        config = GenerationConfig(**chosen, do_sample=False, max_new_tokens=limit)
        self._model.get_base_model().generation_config = GenerationConfig()  # `settings` has it
        output = self._model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=config,
            logits_processor=[tie_breaker],
            tokenizer=tokenizer,  # for stop_strings
        )
        return output[0, prompt.shape[1] :].tolist(), tie_breaker.num_ties

    def logprobs(self, samples: Sequence[LogprobSample], dtype: str = "float32") -> list[float]:
        """Return the teacher-forced log-probability of every token that the samples list."""
        return _logprobs(self._model if dtype == "float32" else self._load(dtype), samples)

    def without_added_tokens(self, sample: LogprobSample) -> LogprobSample:
        """Return the sample over the base's tokens alone, if only that brings it within rounding.

        A vLLM pool gives such log-probabilities for an adapter with unused added tokens.
        """
        size = self._base_vocab_size
        if self.vocab_size <= size or max(chain(*sample.top)) >= size:
            return sample
        narrow = replace(sample, vocab_size=size)
        error, rest = (max_abs_error(sample.logprobs, self.logprobs([s])) for s in (sample, narrow))
        return narrow if error > max(2 * rest, FLOAT32_TOLERANCE) else sample

    def base_logprobs(self, samples: Sequence[LogprobSample]) -> list[float]:
        """Like `logprobs`, without the adapter. It loads the base again, as PEFT may change it."""
        return _logprobs(self._load_base("float32"), samples)

    def _load(self, dtype: str) -> Any:
        # PEFT bars LoRA on a Mamba layer's out_proj, but only its kernel for training skips that.
        allow_out_proj = mock.patch.object(LoraModel, "_check_target_module_compatiblity")
        with warnings.catch_warnings(), allow_out_proj:
            warnings.simplefilter("ignore")
            # Given names that it does not know, PEFT only warns, and answers as the base.
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = PeftModel.from_pretrained(self._load_base(dtype), self._adapter)
            # Only this reports the tensors that PEFT has no use for, such as Tinker's head.
            loaded = model.load_adapter(self._adapter, "default", torch_device="cpu")
        if ignored := [key for key in loaded.unexpected_keys if ".lora_" in key]:
            raise ValueError(f"PEFT ignores {ignored[0]}")
        return model.eval()

    def _load_base(self, dtype: str) -> Any:
        model = _load_dequantized(self._loader, self._base, getattr(torch, dtype))
        self._base_vocab_size: int = model.get_input_embeddings().num_embeddings
        if (size := self._saved_vocab_size(model)) != self._base_vocab_size:
            model.resize_token_embeddings(size, mean_resizing=False)
        return model.eval()

    def _saved_vocab_size(self, model: Any) -> int:
        """Infer the vocabulary's size from the saved tensors. No setting records a resize."""
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        paths = "|".join(path for path, module in model.named_modules() if module in ends)
        for key, tensor in load_peft_weights(str(self._adapter), device="cpu").items():
            if re.search(rf"\.({paths})\.(token_adapter\.)?(base_layer\.)?weight$", key):
                return len(tensor)
        trained: Any = LoraConfig.from_pretrained(str(self._adapter)).trainable_token_indices or []
        ids = chain(*trained.values()) if isinstance(trained, dict) else trained
        return int(max([ends[0].num_embeddings, *(each + 1 for each in ids)]))


def _load_dequantized(loader: Any, base: Path, dtype: torch.dtype) -> Any:
    """Load a base. A 4-bit one is widened, since its own kernels would round it to 16 bits."""
    options = {"dtype": dtype, "attn_implementation": "eager"}  # the others drop soft caps
    if linked_files(base):
        # transformers' own reader of GGUF drops settings, such as Llama 3's rope scaling.
        read = read_model(base)
        weights = {name: widen(tensor) for name, tensor in read.state_dict().items()}
        return type(read).from_pretrained(None, config=read.config, state_dict=weights, **options)
    load = partial(loader.from_pretrained, base, trust_remote_code=False, **options)
    stated = _stated_quantization(base)
    if stated.get("quant_method") == "mxfp4":
        model = load(quantization_config=Mxfp4Config(dequantize=True))
    elif stated.get("load_in_4bit"):
        model = load(device_map="cpu")
        for parameter in model.parameters():
            if state := getattr(parameter, "quant_state", None):
                state.dtype = dtype
        model.dequantize()
    else:
        return load()
    for parameter in model.parameters():  # transformers leaves some as they were stored
        parameter.data = parameter.data.to(dtype)
    return model


def _stated_quantization(base: Path) -> dict[str, Any]:
    return getattr(_read_config(base), "quantization_config", None) or {}


@dataclass
class _TieBreaker:
    """A logits processor that picks the fleet's token at a near-tie, which rounding may tip.

    This keeps the rest of the two answers comparable.
    """

    prompt_length: int
    found: list[int]
    tie: float
    num_ties: int = 0

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        answer = ids[0, self.prompt_length :].tolist()
        if len(answer) < len(self.found) and answer == self.found[: len(answer)]:
            token, best = self.found[len(answer)], int(scores.argmax())
            if (
                token != best
                and token < scores.shape[1]
                and scores[0, best] - scores[0, token] <= self.tie
            ):
                self.num_ties += 1
                scores[0, token] = torch.inf
        return scores


@torch.inference_mode()
def _logprobs(model: Any, samples: Sequence[LogprobSample]) -> list[float]:
    found = []
    for sample in samples:
        tokens = torch.tensor([sample.prompt + sample.answer[:-1]])
        logits = model(tokens).logits[0, len(sample.prompt) - 1 :, : sample.vocab_size]
        rows = logits.float().log_softmax(-1)
        found += [float(row[i]) for row, top in zip(rows, sample.top, strict=True) for i in top]
    return found


class TrainerFiles:
    """Loads a trainer's tokenizer, template and settings. Whatever they lack is the base's."""

    def __init__(self, folders: Sequence[Path]) -> None:
        """`folders` are searched in order, so put the nearest to the weights first."""
        self._folders = folders
        self._tokenizer = self._nearest(VOCABULARY_FILES | TOKENIZER_CONFIG_FILES)
        self.has_vocabulary = not VOCABULARY_FILES.isdisjoint(self._tokenizer)

    def json(self, name: str) -> dict[str, Any] | None:
        file = self._nearest({name}).get(name)
        return dict(json.loads(file.read_bytes())) if file else None

    def tokenizer(self, base_tokenizer: Any, base: Path) -> Any:
        files = self._tokenizer
        if not files:
            return base_tokenizer
        with TemporaryDirectory() as scratch:
            for name, file in files.items():
                is_binary = name == "tokenizer.model"
                content = file.read_bytes() if is_binary else _read_text(file).encode()
                Path(scratch, name).write_bytes(content)
            if not self.has_vocabulary:
                base_tokenizer.backend_tokenizer.save(f"{scratch}/tokenizer.json")
            if "tokenizer.json" in files or not self.has_vocabulary:
                # A family's own class would rebuild parts of the file.
                tokenizer = PreTrainedTokenizerFast.from_pretrained(
                    scratch, trust_remote_code=False
                )
            else:
                config = _read_config(base)
                tokenizer = AutoTokenizer.from_pretrained(
                    scratch, config=config, trust_remote_code=False
                )
        if not (self.has_vocabulary and "tokenizer_config.json" in files):  # they amend the base's
            vocabulary, own = tokenizer.get_vocab(), tokenizer.special_tokens_map
            for name, token in base_tokenizer.special_tokens_map.items():
                if name not in own and isinstance(token, str) and token in vocabulary:
                    setattr(tokenizer, name, token)
        return tokenizer

    def template(self, base_tokenizer: Any) -> str | None:
        files = self._nearest(TEMPLATE_FILES)
        found = [
            _read_text(file)
            if name.endswith(".jinja")
            else json.loads(_read_text(file)).get("chat_template")
            for name in TEMPLATE_FILES
            if (file := files.get(name))
        ]
        template = next(filter(None, found), base_tokenizer.chat_template)
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        return template.get("default") if isinstance(template, dict) else template

    def _nearest(self, names: Collection[str]) -> dict[str, Path]:
        """Return those of `names` that are in the first folder to have any of them."""
        found = ({n: f / n for n in names if (f / n).is_file()} for f in self._folders)
        return next(filter(None, found), {})


def _read_config(base: Path) -> Any:
    return AutoConfig.from_pretrained(base, trust_remote_code=False)


def _read_text(file: Path) -> str:
    """Read a file that may have a BOM or be UTF-16, which transformers does not expect."""
    content = file.read_bytes()
    return content.decode(json.detect_encoding(content))


class ReferenceTokenizer:
    """Encodes prompts, finds stop tokens and decodes answers as transformers does.

    Comments mark the rules by which the fleet departs from plain transformers on purpose.
    """

    def __init__(self, files: TrainerFiles, base: Path, base_tokenizer: Any, own: Defaults) -> None:
        self._base_tokenizer = base_tokenizer
        self.tokenizer = files.tokenizer(base_tokenizer, base)
        self.template = files.template(base_tokenizer)
        added = self.tokenizer.added_tokens_decoder
        self.added_ids = [i for i in added if not self._is_base_token(i)]
        # The base's special tokens are left out of the text, but not those that the adapter added.
        self.hidden_ids = [i for i in added if added[i].special and i not in self.added_ids]

        # An answer stops where the base's would, as well as where its own files say.
        config = _read_config(base).get_text_config()
        of_base = TrainerFiles([base]).json(GENERATION_CONFIG) or {}
        saved = of_base if (found := files.json(GENERATION_CONFIG)) is None else found
        usual = _token_ids(of_base.get("eos_token_id"), config.eos_token_id)
        usual = _with_turn_end(usual, base_tokenizer, base_tokenizer.chat_template)
        stops = _token_ids(
            (found or {}).get("eos_token_id"), list(filter(self._is_base_token, usual))
        )
        self.stop_ids = sorted(_with_turn_end(stops, self.tokenizer, self.template))
        self.generation: dict[str, Any] = saved | {"eos_token_id": self.stop_ids or None}

        # A version's own defaults go over its files.
        self._variables = own.chat_template_kwargs
        self.system_prompt = own.system_prompt
        if own.system_prompt is None:
            self.system_prompt = (files.json("args.json") or {}).get("system")
        if own.repetition_penalty is not None:
            self.generation["repetition_penalty"] = own.repetition_penalty
        self.penalty: float = self.generation.get("repetition_penalty") or 1
        # Whether the version has no penalty of its own, so that an operator's default applies.
        self.inherits_penalty = own.repetition_penalty is None and (
            self.penalty in (1, of_base.get("repetition_penalty"))
        )

    def encode(self, prompt: Prompt, days_ahead: int = 0) -> list[int]:
        """Return a prompt's token ids. A template may raise, and may use the date."""
        if isinstance(prompt, str):
            ids = list(self.tokenizer(prompt).input_ids)
            # An add_eos_token that was saved with the adapter is for training.
            own, usual = (self._adds_eos(each) for each in (self.tokenizer, self._base_tokenizer))
            return ids[:-1] if own and not usual else ids
        # ms-swift's system prompt, or the push's, stands in where a chat has none.
        if self.system_prompt and all(message["role"] != "system" for message in prompt):
            prompt = [{"role": "system", "content": self.system_prompt}, *prompt]
        now = datetime.now() + timedelta(days=days_ahead)
        variables = {"strftime_now": now.strftime} | self._variables
        encoded = self.tokenizer.apply_chat_template(
            prompt, chat_template=self.template, add_generation_prompt=True, **variables
        )
        return list(encoded["input_ids"])

    def split_answer(self, prompt: list[int], answer: list[int], is_chat: bool) -> tuple[str, str]:
        """Decode an answer into its reasoning and its text."""
        answer = [i for i in answer if i not in self.stop_ids]
        if not is_chat:  # it continues its prompt, where a chat's answer stands by itself
            return "", self._visible_text(prompt + answer)[len(self._visible_text(prompt)) :]
        # Reasoning is split off, without its tags and the space around them.
        for opening, closing in THINKING_TAGS.items():
            if opening in (self.template or "") or closing in (self.template or ""):
                end = self.decode(prompt).rstrip()
                if end.endswith(closing):
                    break
                text = self._visible_text(answer, kept=(opening, closing))
                text = opening + text if end.endswith(opening) else text
                first, last = re.escape(opening), re.escape(closing)
                parts = re.fullmatch(rf"\s*{first}\s*(.*?)\s*(?:{last}\s*(.*))?", text, re.DOTALL)
                return (parts[1], parts[2] or "") if parts else ("", text)
        return "", self._visible_text(answer)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def _visible_text(self, ids: list[int], kept: Sequence[str] = ()) -> str:
        return self.decode([i for i in ids if i not in self.hidden_ids or self.decode([i]) in kept])

    def _is_base_token(self, token_id: int) -> bool:
        own, base = self.tokenizer.backend_tokenizer, self._base_tokenizer.backend_tokenizer
        return bool(own.id_to_token(token_id) == base.id_to_token(token_id))

    def _adds_eos(self, tokenizer: Any) -> bool:
        return tokenizer(LAST_WORD).input_ids[-1] in self.stop_ids


def _with_turn_end(stops: set[int], tokenizer: Any, template: Any) -> set[int]:
    """Add the tokenizer's eos to `stops`, and the token with which the template ends a turn."""
    stops = stops | _token_ids(tokenizer.eos_token_id)
    added, ending = tokenizer.added_tokens_decoder, _text_after_answer(tokenizer, template)
    ids = tokenizer(ending, add_special_tokens=False).input_ids
    special = [i for i in ids if i in added and added[i].special]
    ends = special or [i for i in ids[-1:] if i in added]
    return stops | set(ends[:1]) if stops.isdisjoint(ids) else stops


def _text_after_answer(tokenizer: Any, template: Any) -> str:
    """Return what the template writes after an assistant's message."""
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": LAST_WORD}]
    for chat in (turns, [{"role": "system", "content": "Help."}, *turns]):
        with suppress(Exception):  # there is no template, or it refuses, in any way that it likes
            text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
            return str(text.split(LAST_WORD)[1].strip())
    return ""


def _token_ids(*settings: int | list[int] | None) -> set[int]:
    return {i for each in settings for i in ([each] if isinstance(each, int) else each or [])}
