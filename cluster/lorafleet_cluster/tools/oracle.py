"""A version as transformers and PEFT run it, with none of the fleet's maths."""

import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, load_peft_weights
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from lorafleet import Generation
from lorafleet_cluster.tools.pulled import Pulled

logger = logging.getLogger(__name__)

# These choose another search, length or form of output. All others hold as they are saved.
NOT_FOR_GREEDY = {
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_beams", "early_stopping", "length_penalty"),
    *(
        "max_length",
        "max_new_tokens",
        "max_time",
        "num_return_sequences",
        "prompt_lookup_num_tokens",
    ),
    *("return_dict_in_generate", "use_cache", "cache_implementation", "cache_config"),
}


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    answer: list[int]
    top: list[dict[int, float]]  # at each token of the answer: id -> log-probability


def largest_gap(found: Sequence[float], expected: Sequence[float]) -> float:
    gaps = (torch.tensor(found) - torch.tensor(expected)).abs()
    return float(gaps.nan_to_num(torch.inf, torch.inf).max())


class Oracle:
    def __init__(self, base: Path, adapter: Path, loaded_from: str) -> None:
        self.loaded_from = loaded_from
        self._base = base
        self._adapter = adapter
        self._model = self._load("float32")
        self.vocab_size: int = self._model.config.get_text_config().vocab_size

    @classmethod
    def of(cls, pulled: Pulled, base: Path) -> "Oracle":
        """From the files as pushed where PEFT can read them, since only that checks intake too."""
        disable_progress_bar()
        if pulled.original and (pulled.original[0] / "adapter_config.json").is_file():
            try:
                return cls(base, pulled.original[0], "the files as they were pushed")
            except Exception as error:  # PEFT raises anything at another format's files
                logger.debug("PEFT could not load the original: %r", error)
        return cls(base, pulled.export, "the fleet's export, so intake itself is not checked")

    def generate(
        self, found: Generation, settings: dict[str, Any], tokenizer: Any, limit: int, tie: float
    ) -> tuple[list[int], int]:
        """The greedy answer to the same prompt, and how often it followed the fleet at a tie."""
        prompt = torch.tensor([found.prompt_token_ids])
        # A penalty stretches the scores, and their errors with them.
        penalty = settings.get("repetition_penalty") or 1
        following = _Following(prompt.shape[1], found.token_ids, tie * max(penalty, 1 / penalty))
        known = GenerationConfig().to_dict().keys() - NOT_FOR_GREEDY
        chosen = {name: value for name, value in settings.items() if name in known}
        config = GenerationConfig(**chosen, do_sample=False, max_new_tokens=limit)
        self._model.get_base_model().generation_config = GenerationConfig()  # `settings` has it
        output = self._model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=config,
            logits_processor=[following],
            tokenizer=tokenizer,  # for stop_strings
        )
        return output[0, prompt.shape[1] :].tolist(), following.num_ties

    def logprobs(self, samples: Sequence[Sample], dtype: str = "float32") -> list[float]:
        return _logprobs(self._model if dtype == "float32" else self._load(dtype), samples)

    def base_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        """A fresh model, since PEFT changes the base's weights for some adapters."""
        return _logprobs(self._load_base("float32"), samples)

    def _load(self, dtype: str) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Given names that it does not know, PEFT only warns, and answers as the base.
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = PeftModel.from_pretrained(self._load_base(dtype), self._adapter)
            # Of tensors that it has no use for, such as Tinker's head, only this tells.
            loaded = model.load_adapter(self._adapter, "default", torch_device="cpu")
        if ignored := [key for key in loaded.unexpected_keys if ".lora_" in key]:
            raise ValueError(f"PEFT ignores {ignored[0]}")
        return model.eval()

    def _load_base(self, dtype: str) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(
            self._base,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",  # the others drop soft caps
            trust_remote_code=False,
        )
        if (size := self._saved_vocabulary(model)) != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(size, mean_resizing=False)
        return model.eval()

    def _saved_vocabulary(self, model: Any) -> int:
        """No setting says that a trainer resized the embedding. Only what it saved does."""
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        paths = "|".join(path for path, module in model.named_modules() if module in ends)
        for key, tensor in load_peft_weights(str(self._adapter), device="cpu").items():
            if re.search(rf"\.({paths})\.(token_adapter\.)?(base_layer\.)?weight$", key):
                return len(tensor)
        trained: Any = LoraConfig.from_pretrained(str(self._adapter)).trainable_token_indices or []
        ids = chain(*trained.values()) if isinstance(trained, dict) else trained
        return int(max([ends[0].num_embeddings, *(each + 1 for each in ids)]))


@dataclass
class _Following:
    """Rounding may tip a near-tie. Taking the fleet's side there keeps the rest comparable."""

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
def _logprobs(model: Any, samples: Sequence[Sample]) -> list[float]:
    found = []
    for sample in samples:
        tokens = torch.tensor([sample.prompt + sample.answer[:-1]])
        rows = model(tokens).logits[0, len(sample.prompt) - 1 :].float().log_softmax(-1)
        found += [float(row[i]) for row, top in zip(rows, sample.top, strict=True) for i in top]
    return found
