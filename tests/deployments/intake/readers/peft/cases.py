"""Adapters of each kind that PEFT can save for a dense model, by the family of the base."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from peft.tuners.lora import BdLoraConfig, KasaConfig, LoraLayer, MontecloraConfig, VeloraConfig
from peft.tuners.lora.variants import QALoraLinearVariant
from safetensors.torch import save_file

from lorafleet_store.records import Feature
from tests.deployments.intake.answers import copy_of_base
from tests.deployments.intake.readers.peft.training import (
    PADDED_SIZE,
    WEIGHTS,
    change_config,
    change_tensors,
    drop_tensors,
    resize,
    save_state_dict,
    train,
)
from tests.models import VOCAB_SIZE, random_prompt

TRAINED_TOKENS = [9, 4, 200]
INVOCATION = [7, 8]
PROMPT = [*random_prompt(0, 3), *INVOCATION, *TRAINED_TOKENS, *INVOCATION, 11]
ADDED = [VOCAB_SIZE + 2, VOCAB_SIZE]
ENDS = ["embed_tokens", "lm_head"]
GAIN, BIAS, ROWS, WHOLE = Feature.GAIN, Feature.BIAS, Feature.ROWS, Feature.REPLACEMENT
CUT, UNUSED = Feature.CUT_VOCABULARY, Feature.UNUSED_TOKENS


@dataclass
class Case:
    make: Callable  # saves an adapter, and returns the model that it should answer as
    ignore: Callable  # alters the folder into what a reader would see that ignored the feature
    features: set = field(default_factory=set)
    trained_on: str | None = None  # another base with the same weights
    ending: list = field(default_factory=list)  # of its prompt


def peft(**settings):
    return partial(train, **settings)


def without(pattern=None, **settings):
    def ignore(folder):
        change_config(folder, **settings)
        if pattern:
            drop_tensors(folder, pattern)

    return ignore


A_MODULE = without(r"\.1\..*\.(down_proj|c_fc)\.")
DORA = without("magnitude", use_dora=False)
INIT = without(init_lora_weights=True)


def keep_initial(model, folder):
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(folder.with_name("initial"))
    model.peft_config["default"].init_lora_weights = "pissa_niter_2"


def save_converted(model, folder):
    initial = str(folder.with_name("initial"))
    model.save_pretrained(folder, path_initial_model_for_weight_conversion=initial)


def pool_inputs(model, _):
    """PEFT chooses this variant only for GPTQ layers."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_variant["default"] = QALoraLinearVariant()
            QALoraLinearVariant.init(layer, "default", model.peft_config["default"])
            torch.nn.init.normal_(layer.lora_A["default"].weight, std=0.02)


def one_block_only(folder):
    def change(tensor):
        return torch.cat([tensor[: len(tensor) // 2], 0 * tensor[len(tensor) // 2 :]])

    change_tensors(folder, lambda old: {key: change(tensor) for key, tensor in old.items()})


LLAMA = {
    "a float alpha": Case(peft(lora_alpha=9.5), without(lora_alpha=9)),
    "rsLoRA": Case(peft(use_rslora=True, rank_pattern={"v_proj": 9}), without(use_rslora=False)),
    "patterns": Case(
        peft(rank_pattern={"q_proj": 2}, alpha_pattern={r"^model\.layers\.1\..*": 5, "v_proj": 30}),
        without(alpha_pattern={"v_proj": 30, r"^model\.layers\.1\..*": 5}),
    ),
    "all-linear but some": Case(
        peft(target_modules="all-linear", exclude_modules=["k_proj"]), A_MODULE
    ),
    "one layer": Case(peft(layers_to_transform=[1], layers_pattern="layers"), A_MODULE),
    "DoRA": Case(peft(use_dora=True), DORA, {GAIN}),
    "DoRA on both ends": Case(
        peft(use_dora=True, target_modules=ENDS), DORA, {GAIN, Feature.EMBEDDING, Feature.HEAD}
    ),
    "lora_bias": Case(peft(lora_bias=True), without(r"\.bias"), {BIAS}),
    "all biases": Case(peft(bias="all", lora_bias=True), without(r"k_proj\.bias"), {BIAS}),
    "biases under DoRA": Case(
        peft(bias="lora_only", use_dora=True), without(r"\.bias"), {BIAS, GAIN}
    ),
    "saved modules": Case(
        peft(modules_to_save=[*ENDS, "input_layernorm", "o_proj"]),
        without("layernorm"),
        {WHOLE, BIAS},
    ),
    "embedding": Case(
        peft(target_modules=["embed_tokens", "q_proj"]), without("embed"), {Feature.EMBEDDING}
    ),
    "head": Case(peft(target_modules=["lm_head", "q_proj"]), without("lm_head"), {Feature.HEAD}),
    "trainable tokens": Case(
        peft(trainable_token_indices=TRAINED_TOKENS),
        without(trainable_token_indices=sorted(TRAINED_TOKENS)),
        {ROWS},
    ),
    "trainable tokens by module": Case(
        peft(trainable_token_indices={"embed_tokens": [4], "lm_head": [30, 2]}),
        without("lm_head"),
        {ROWS},
    ),
    "added tokens": Case(
        peft(before=resize(VOCAB_SIZE + 3)), without("embed|lm_head"), {UNUSED}, ending=ADDED
    ),
    "added tokens, trained whole": Case(
        peft(before=resize(VOCAB_SIZE + 3), modules_to_save=ENDS),
        without("embed|lm_head"),
        {ROWS, WHOLE},
        ending=ADDED,
    ),
    "added tokens under DoRA": Case(
        peft(before=resize(VOCAB_SIZE + 3), target_modules=ENDS, use_dora=True),
        DORA,
        {ROWS, GAIN, Feature.EMBEDDING, Feature.HEAD},
        ending=ADDED,
    ),
    "aLoRA": Case(
        peft(alora_invocation_tokens=INVOCATION, task_type="CAUSAL_LM"),
        without(alora_invocation_tokens=None),
        {Feature.ACTIVATION},
    ),
    "aLoRA beside what is always on": Case(
        peft(
            alora_invocation_tokens=INVOCATION,
            task_type="CAUSAL_LM",
            lora_bias=True,
            modules_to_save=["input_layernorm"],
            trainable_token_indices=TRAINED_TOKENS,
        ),
        without(alora_invocation_tokens=None),
        {Feature.ACTIVATION, BIAS, WHOLE, ROWS},
    ),
    **{
        f"init {init}": Case(peft(init_lora_weights=init), A_MODULE)
        for init in (False, "gaussian", "orthogonal", "mica", "nora", "eva")
    },
    "PiSSA": Case(peft(init_lora_weights="pissa"), INIT),
    "PiSSA under DoRA": Case(peft(init_lora_weights="pissa", use_dora=True), INIT, {GAIN}),
    "OLoRA": Case(peft(init_lora_weights="olora", lora_alpha=6), INIT),
    "a converted save": Case(
        peft(
            init_lora_weights="pissa_niter_2",
            use_rslora=True,
            after=keep_initial,
            save=save_converted,
        ),
        without(lora_alpha=12),
    ),
    "KaSA": Case(peft(kasa_config=KasaConfig()), without("lora_diag", kasa_config=None)),
    "BD-LoRA": Case(
        peft(
            use_bdlora=BdLoraConfig(
                target_modules_bd_a=["down_proj"],
                target_modules_bd_b=["q_proj", "v_proj"],
                nblocks=2,
            )
        ),
        one_block_only,
    ),
    "VeLoRA": Case(peft(velora_config=VeloraConfig()), A_MODULE),
    "MonteCLoRA": Case(peft(monteclora_config=MontecloraConfig()), A_MODULE),
    "QA-LoRA": Case(peft(use_qalora=True, after=pool_inputs), A_MODULE),
    "QA-LoRA's flag alone": Case(peft(use_qalora=True), A_MODULE),
    "a raw state_dict": Case(
        peft(use_dora=True, modules_to_save=["norm"], save=save_state_dict), DORA, {GAIN, WHOLE}
    ),
}

# Gemma ties its head, scales its embedding, and here has rows beyond its tokenizer's.
GEMMA = {
    "the embedding alone": Case(
        peft(target_modules=["embed_tokens", "q_proj"]), without("embed"), {Feature.EMBEDDING}
    ),
    "the head alone": Case(
        peft(target_modules=["lm_head", "q_proj"]), without("lm_head"), {Feature.HEAD}
    ),
    "a saved embedding alone": Case(
        peft(modules_to_save=["embed_tokens"]), without(modules_to_save=None), {WHOLE}
    ),
    "tied factors": Case(
        peft(target_modules=["embed_tokens"], ensure_weight_tying=True),
        without("lm_head"),
        {Feature.EMBEDDING, Feature.HEAD},
    ),
    "tied copies": Case(
        peft(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        without("lm_head"),
        {WHOLE},
    ),
    "trainable tokens": Case(
        peft(trainable_token_indices=TRAINED_TOKENS), without("token_adapter"), {ROWS}
    ),
    "trainable tokens under LoRA on the head": Case(
        peft(trainable_token_indices=TRAINED_TOKENS, target_modules=["lm_head", "q_proj"]),
        without("token_adapter"),
        {ROWS, Feature.HEAD},
    ),
    "added and trained tokens": Case(
        peft(before=resize(PADDED_SIZE + 2), trainable_token_indices=[PADDED_SIZE + 1, 4]),
        without("tokens_delta"),
        {ROWS},
        ending=[PADDED_SIZE, PADDED_SIZE + 1],
    ),
    "added tokens, saved on one side": Case(
        peft(before=resize(PADDED_SIZE + 2), target_modules=["embed_tokens", "q_proj"]),
        without("embed"),
        {ROWS, Feature.EMBEDDING},
        ending=[PADDED_SIZE + 1],
    ),
    "padding cut off": Case(peft(before=resize(VOCAB_SIZE)), without("embed|lm_head"), {CUT}),
    "padding cut off, under DoRA": Case(
        peft(before=resize(VOCAB_SIZE), target_modules=ENDS, use_dora=True),
        DORA,
        {CUT, GAIN, Feature.EMBEDDING, Feature.HEAD},
    ),
    "OLoRA on the head": Case(
        peft(target_modules=["lm_head"], init_lora_weights="olora", lora_alpha=2),
        without("lm_head.lora"),
        {Feature.HEAD, WHOLE},
    ),
}


def peft_0_2(base, folder):
    """Its merged layer ran B as a grouped convolution, and left the keys' outputs alone."""
    train(base, folder, target_modules=["c_attn"], fan_in_fan_out=True)
    change_config(folder, enable_lora=[True, False, True])
    model, tensors = copy_of_base(base), {}
    for number, block in enumerate(model.transformer.h):
        hidden = block.attn.embed_dim
        a, b = 0.1 * torch.randn(2 * 4, hidden), 0.1 * torch.randn(2 * hidden, 4, 1)
        queries, values = torch.nn.functional.conv1d(a[None], b, groups=2)[0].chunk(2)
        block.attn.c_attn.weight.data += 12 / 4 * torch.cat([queries, 0 * values, values]).T
        path = f"base_model.model.transformer.h.{number}.attn.c_attn"
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    save_file(tensors, folder / WEIGHTS)
    return model


conv1d = partial(peft, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
GPT2 = {
    "Conv1D": Case(conv1d(), A_MODULE),
    "DoRA": Case(conv1d(use_dora=True), DORA, {GAIN}),
    "PiSSA": Case(conv1d(init_lora_weights="pissa"), INIT),
    "the norms' biases": Case(conv1d(bias="all"), without("ln_"), {BIAS}),
    "a saved square layer": Case(
        conv1d(target_modules=["c_attn"], modules_to_save=["attn.c_proj"]),
        without(r"c_proj\.weight"),
        {WHOLE, BIAS},
    ),
    "a raw state_dict": Case(conv1d(save=save_state_dict), without(r"c_fc\.lora")),
    "PEFT 0.2": Case(peft_0_2, without(enable_lora=[True, True, False])),
}


def across(trained_on, targets, saved):
    return {
        "plain": Case(peft(target_modules=targets), without("up_proj"), set(), trained_on),
        "DoRA": Case(peft(target_modules=targets, use_dora=True), DORA, {GAIN}, trained_on),
        "biases": Case(
            peft(target_modules=targets, lora_bias=True), without(r"\.bias"), {BIAS}, trained_on
        ),
        "PiSSA": Case(
            peft(target_modules=targets, init_lora_weights="pissa"), INIT, set(), trained_on
        ),
        "saved": Case(
            peft(target_modules=["o_proj"], modules_to_save=[saved]),
            without(saved),
            {WHOLE},
            trained_on,
        ),
    }
