"""Tiny seeded models and adapters, and PEFT's answers for them."""

import copy
import string
from dataclasses import dataclass

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from lorafleet_deployments.models.describe import auto_class

torch.set_num_threads(1)  # on a busy machine, its threads mostly wait for each other

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VOCAB_SIZE = 320
CONTEXT_LENGTH = 512
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_LENGTH,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 128,
}
# What a multimodal family needs beside its decoder's settings.
_MULTIMODAL = {
    "gemma3": {
        "vision_config": _VISION | {"image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {},
    "mistral3": {"vision_config": _VISION, "tie_word_embeddings": False},
    "qwen2_5_vl": {"vision_config": _QWEN_VISION},
    "qwen3_5": {"vision_config": _QWEN_VISION},
    "qwen3_vl": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
}
_MROPE = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
# What a family needs beside SHAPE. GPT-2 and Gemma tie the head to the embedding.
FAMILY_SHAPES = {
    "gemma": {"head_dim": 32, "pad_token_id": None},
    "gpt2": {"n_inner": 192},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"pad_token_id": None},
    "qwen2_5_vl": _MROPE,
    "qwen3_moe": _QWEN_EXPERTS,
    "qwen3_vl": _MROPE,
    "qwen3_vl_moe": _MROPE | _QWEN_EXPERTS | {"norm_topk_prob": True},
}
_EXPERT_TARGETS = {
    "target_modules": PROJECTIONS[:4],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
# `make_adapter`'s settings for all of a family's projections, where those are not Llama's.
FAMILY_TARGETS = {
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    "gemma3": {"target_modules": rf".*language_model.*\.({'|'.join(PROJECTIONS)})"},
    "lfm2": {"target_modules": "all-linear"},
    "mixtral": _EXPERT_TARGETS,
    "phi": {"target_modules": [*PROJECTIONS[:3], "dense", "fc1", "fc2"]},
    "phi3": {"target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]},
    "qwen3_moe": _EXPERT_TARGETS,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pairs = [a + b for a in "aeiou" for b in string.ascii_lowercase]
    tokenizer.train_from_iterator(pairs, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def make_base(folder, seed=0, dtype=torch.bfloat16, **overrides):
    """Save a two-layer Llama whose answers depend strongly on its weights and its context."""
    return _save_base(_new_model("llama", seed, overrides), folder, dtype)


def make_family_base(folder, family, seed=0, dtype=torch.bfloat16, **overrides):
    """As `make_base`, for any of transformers' model types, and with random norms and biases."""
    model = _new_model(family, seed, overrides)
    for name, parameter in model.state_dict(keep_vars=True).items():
        if parameter.ndim == 1 or name.endswith("_bias"):  # zeros and ones would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    return _save_base(model, folder, dtype)


def _new_model(family, seed, overrides):
    settings = copy.deepcopy(SHAPE | FAMILY_SHAPES.get(family, {}) | overrides)
    if family == "gpt2":
        del settings["num_key_value_heads"]  # it would keep one, and not obey it
    if family in _MULTIMODAL:
        settings = {"text_config": settings, **copy.deepcopy(_MULTIMODAL[family])}
    config = AutoConfig.for_model(family, **settings)
    torch.manual_seed(seed)
    return auto_class(config).from_config(config)


def _save_base(model, folder, dtype):
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_base(base, dtype=torch.float32):
    return auto_class(AutoConfig.from_pretrained(base)).from_pretrained(base, dtype=dtype).eval()


def make_adapter(base, folder, seed, rank=8, **overrides):
    """Have PEFT save an adapter with non-zero weights."""
    settings = {"r": rank, "lora_alpha": 2 * rank, "target_modules": PROJECTIONS}
    torch.manual_seed(seed)
    model = get_peft_model(load_base(base), LoraConfig(**settings | overrides))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(parameter, std=0.3 / rank**0.5)
    model.save_pretrained(folder)
    return folder


def make_resized_adapter(base, folder, size, tokenizer=None, mean_resizing=True, **overrides):
    """As `make_adapter`, after resizing the vocabulary. PEFT then saves the frozen rows too."""
    torch.manual_seed(0)
    model = load_base(base)
    model.resize_token_embeddings(size, mean_resizing=mean_resizing)
    settings = {"r": 4, "target_modules": PROJECTIONS, "init_lora_weights": False}
    get_peft_model(model, LoraConfig(**settings | overrides)).save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


def learn_by_heart(model, prompt, answer, learning_rate):
    """Until each token of the answer has more than half of the probability."""
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate)
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    while (loss := model(ids, labels=labels).loss) * len(answer) > 0.6:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def load_peft(base, adapter=None, dtype=torch.float32):
    model = load_base(base, dtype)
    return PeftModel.from_pretrained(model, adapter).eval() if adapter else model


@dataclass
class Answer:
    token_ids: list
    logprobs: list


@torch.inference_mode()
def greedy(model, prompt, num_tokens):
    """The oracle: whole forward passes, with no cache and no stop token."""
    answer = Answer([], [])
    for _ in range(num_tokens):
        logits = model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, -1]
        logprob, token_id = logits.float().log_softmax(-1).max(-1)
        answer.token_ids.append(int(token_id))
        answer.logprobs.append(float(logprob))
    return answer


def random_prompt(seed, length, vocab_size=VOCAB_SIZE):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, vocab_size, (length,), generator=generator).tolist()
