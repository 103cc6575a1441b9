"""The check that decides whether the engine serves a model: its miniature must give its own logits.

The miniature answers two sequences in one batch, one of them with a random update to every module
that an adapter may change. They are cut into chunks, cross a page, and are then found in the prefix
cache. The oracle is plain transformers, with those updates merged into its weights.
"""

import hashlib
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from lorafleet.errors import ConfigurationError, LorafleetError
from lorafleet_deployments.engines.builtin import miniature, support
from lorafleet_deployments.engines.builtin.core import EngineCore
from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.models.describe import modules_of
from lorafleet_deployments.protocol import EngineRequest, EngineSettings, SamplingParams, Token
from lorafleet_store.records import Module
from lorafleet_store.tensors.module_update import ModuleUpdate

SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS, STEP_TOKENS = 5, 45, 3, 24
RANK = 2
TOLERANCE = 2e-3  # of the logits' spread
SETTINGS = EngineSettings(Path(), "cpu", "float32", None, RANK, context_length=1024, threads=1)


class UncheckableError(ConfigurationError):
    """No miniature of the model runs in plain transformers."""


def check_model(config: Any, kernels: AnyKernels | None = None, passes: Path | None = None) -> None:
    """Reject a model whose miniature the engine does not run exactly.

    It runs on the host, on these kernels or the reference's. A pass is remembered in that folder.
    """
    marker = passes and passes / _fingerprint(config)
    if marker and marker.exists():
        return
    # A near tie between two experts can fall either way. A fault shows with any weights.
    if (fault := find_fault(config, kernels, seed=0)) and find_fault(config, kernels, seed=1):
        raise support.unsupported(
            f"this {config.model_type!r} model, which failed its check: {fault}"
        )
    if marker:
        with suppress(OSError):  # the volume may be read-only
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _fingerprint(config: Any) -> str:
    """Hash all that a pass depends on: the configuration, the libraries and the engine's code."""
    versions = f"{torch.__version__} {transformers.__version__}"
    digest = hashlib.sha256(f"{config.to_json_string()} {versions}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def find_fault(
    config: Any, kernels: AnyKernels | None, seed: int, length: int = LONG_PROMPT
) -> str | None:
    """Return how the engine's answers differ from the oracle's, or None if they do not."""
    oracle, generator = _build_miniature(config, seed), torch.Generator().manual_seed(seed)
    try:
        model = ModelRunner(deepcopy(oracle), SETTINGS, kernels or ReferenceKernels())
    except ConfigurationError:
        raise
    except Exception as error:
        return f"its trace failed with {support.summarize_error(error)}"
    model.cache_spec = replace(model.cache_spec, step_tokens=STEP_TOKENS)
    modules = {path: each for path, each in modules_of(oracle) if each.kind != "other"}
    for path, module in modules.items():
        if path not in model.layers and module.kind != "norm":
            return f"there is no place for LoRA on {path}"
    updates = {
        p: _random_update(oracle, p, m, generator) for p, m in modules.items() if p in model.layers
    }
    adapter = model.pack(updates.items())

    def new_sequence(digest: str | None, prompt: list[int], **options: Any) -> Sequence:
        sampling = SamplingParams(logprobs=model.vocab_size, **options)
        request = EngineRequest("check", "", digest, tuple(prompt), NEW_TOKENS, sampling)
        return Sequence(request, model.vocab_size, adapter if digest else None)

    prompt = torch.randint(2, model.vocab_size, [length], generator=generator).tolist()
    whole = {"prompt_logprobs": model.vocab_size}
    plain = new_sequence(None, prompt[-SHORT_PROMPT:], **whole)
    adapted, again = new_sequence("a", prompt, **whole), new_sequence("a", prompt)
    core = EngineCore(model)
    try:
        answers = _answer(core, plain, adapted) | _answer(core, again)
    except Exception as error:  # a model's own operations raise whatever they like
        return f"a batch failed with {support.summarize_error(error)}"

    if fault := _compare(oracle, plain, answers[plain]):
        return f"{fault}, with no adapter"
    for path, update in updates.items():
        _merge(oracle, path, modules[path], update)
    if fault := _compare(oracle, adapted, answers[adapted]):
        return f"{fault}, in a sequence that has an adapter and follows another in its batch"
    if fault := _compare(oracle, again, answers[again]):
        return f"{fault}, after a prefix from the cache"
    return None


def _build_miniature(config: Any, seed: int) -> Any:
    failure = None
    try:
        for shrink in miniature.miniature_configs(config):
            try:
                model = miniature.build_random(shrink(), seed)
                if not _logits(model, [2, 3]).isfinite().all():
                    raise ValueError("its logits are not finite")
            except Exception as error:  # a model's code raises whatever its sizes lead to
                failure = failure or error
            else:
                return model
    except Exception as error:
        failure = error
    cause = support.summarize_error(failure)
    refusal = support.unsupported(f"this model, since no small form of it can be checked ({cause})")
    raise UncheckableError(str(refusal)) from failure


def _answer(core: EngineCore, *sequences: Sequence) -> dict[Sequence, list[Token]]:
    """Return each sequence's tokens that have log-probabilities, its prompt's included."""
    answers: dict[Sequence, list[Token]] = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        core.scheduler.add(sequence)
    while core.has_work:
        for sequence, outcome in core.step():
            if isinstance(outcome, LorafleetError):
                raise outcome
            answers[sequence] += (*outcome.prompt[1:], *outcome.tokens)
    return answers


def _compare(oracle: Any, sequence: Sequence, tokens: list[Token]) -> str | None:
    expected = _logits(oracle, sequence.tokens[:-1])[-len(tokens) :]
    found = torch.tensor([[logprob for _, logprob in sorted(token.top)] for token in tokens])
    errors = (found - expected.log_softmax(-1)).abs().amax(1) / expected.std()
    if (errors <= TOLERANCE).all():
        return None
    position = len(sequence.tokens) - 1 - len(tokens) + int((errors <= TOLERANCE).int().argmin())
    return f"its logits differ from transformers' from position {position} on"


@torch.no_grad()
def _logits(model: Any, tokens: list[int]) -> Tensor:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it warns of slow kernels that only it uses
    try:
        logits: Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    finally:
        transformers.logging.set_verbosity(verbosity)
    return logits.float()


def _weight_of(model: Any, path: str, module: Module) -> Tensor:
    """Return a view of a module's weight as [..., out, in]. An embedding's input is a token."""
    weight: Tensor = model.get_parameter(path if module.is_stack else f"{path}.weight").data
    return weight.mT if module.is_transposed or module.kind == "embedding" else weight


def _random_update(
    model: Any, path: str, module: Module, generator: torch.Generator
) -> ModuleUpdate:
    weight = _weight_of(model, path, module)
    if module.kind == "norm":
        change = 0.2 * torch.rand(weight.shape, generator=generator)
        return ModuleUpdate(replacement=(weight + change).numpy())
    *experts, outputs, inputs = weight.shape
    a = torch.randn(*experts, RANK, inputs, generator=generator)
    b = torch.randn(*experts, outputs, RANK, generator=generator) * (0.3 * inputs**-0.5)
    return ModuleUpdate(a.numpy(), b.numpy())


def _merge(model: Any, path: str, module: Module, update: ModuleUpdate) -> None:
    weight = _weight_of(model, path, module)
    if update.a is not None and update.b is not None:
        weight += torch.from_numpy(update.b) @ torch.from_numpy(update.a)
    else:
        weight.copy_(torch.from_numpy(update.replacement))
