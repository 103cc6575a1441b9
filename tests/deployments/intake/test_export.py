"""Pulled PEFT folders answer as the pushed ones did, and other formats know their limits."""

import numpy as np
import pytest
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.intake.export import export
from lorafleet_deployments.models.files import WeightsNeededError
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.records import SamplingDefaults
from lorafleet_store.tensors.canonical import CanonicalAdapter, CanonicalHeader, write_canonical
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.intake.answers import PROMPT, copy_of_base, logits, pull, tuned
from tests.models import VOCAB_SIZE, make_tokenizer

TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]
ON_ENDS = {"target_modules": ["q_proj", *ENDS]}
PADDED = {"vocab_size": VOCAB_SIZE + 16}
GROWN = {"vocab_size": VOCAB_SIZE + 3}
NEW_IDS = list(range(VOCAB_SIZE, VOCAB_SIZE + 3))
CASES = {
    "mixed ranks": ("llama", {}, {"rank_pattern": {"1.mlp.up_proj": 9}, "use_rslora": True}),
    "PiSSA": ("llama", {}, {"init_lora_weights": "pissa"}),
    "DoRA": ("qwen2", {}, {"use_dora": True, "bias": "lora_only"} | ON_ENDS),
    "LoRA biases": ("qwen2", {}, {"lora_bias": True}),
    "all biases": ("gpt2", {}, {"bias": "all", "use_dora": True}),
    "tied ends": ("llama", TIED, ON_ENDS),
    "replaced": ("llama", {}, {"modules_to_save": [*ENDS, "input_layernorm"]}),
    "one tied end replaced": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "Conv1D replaced": ("gpt2", {}, {"target_modules": ["c_attn"], "modules_to_save": ["c_fc"]}),
    "trained tokens": ("llama", {}, {"trainable_token_indices": [PROMPT[3], 1]}),
    "tied trained tokens": ("llama", TIED, {"trainable_token_indices": [PROMPT[3], 1]}),
    "added tokens": ("llama", {}, GROWN | {"modules_to_save": ENDS}),
    "only added tokens": ("llama", TIED, GROWN | {"trainable_token_indices": NEW_IDS}),
    "added tokens under LoRA": ("llama", TIED, GROWN | ON_ENDS),
    "fewer tokens": ("llama", PADDED, {"vocab_size": VOCAB_SIZE, "modules_to_save": ENDS}),
    "only fewer tokens": ("llama", PADDED, {"vocab_size": VOCAB_SIZE}),
    "only fewer tokens, tied": ("llama", PADDED | TIED, {"vocab_size": VOCAB_SIZE}),
    "fewer under DoRA": ("llama", PADDED, {"vocab_size": VOCAB_SIZE, "use_dora": True} | ON_ENDS),
    "router": (
        "mixtral",
        {},
        {"target_parameters": ["gate.weight"], "rank_pattern": {"weight": 2}},
    ),
    "experts": ("qwen3_moe", {}, {"rank_pattern": {"experts.down_proj": 2}}),
    "only experts": ("mixtral", {}, {"target_modules": []}),
    "aLoRA": ("llama", {}, {"alora_invocation_tokens": PROMPT[4:6]}),
}


def loaded(reader, folder, vocab_size):
    model = copy_of_base(reader.base_folder)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder).eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(("family", "shape", "settings"), CASES.values(), ids=CASES)
def test_a_pulled_folder_answers_alike_and_can_be_pushed_again(
    reader_of, tmp_path, family, shape, settings
):
    reader, folder = reader_of(family, **shape), tmp_path / "pushed"
    vocab_size = settings.get("vocab_size", VOCAB_SIZE)
    prompt = [*PROMPT, vocab_size - 1]
    expected = logits(tuned(reader, folder, **settings), prompt)
    features = set()
    for name in ("pulled", "pulled again"):
        reading = reader.read(folder)
        features.add(reading.adapter.features(reader.base))
        folder = pull("peft", reader, reading, tmp_path / name)
        found = logits(loaded(reader, folder, vocab_size), prompt)
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
    assert len(features) == 1


def test_a_plain_adapter_comes_back_with_its_digest(reader, plain_folder, tmp_path):
    first = reader.read(plain_folder).adapter
    without_weights = BaseWeights(reader.base, None)
    export("peft", first, reader.base, without_weights, reader.tokenizer, tmp_path)
    again = reader.read(tmp_path)
    assert (again.adapter.header, again.adapter.shapes) == (first.header, first.shapes)
    assert again.warnings == ()
    for path, update in again.adapter.items():
        assert np.array_equal(update.a, first[path].a)
        assert np.array_equal(update.b, first[path].b)


@pytest.mark.slow
def test_its_own_text_goes_with_it(reader_of, tmp_path):
    reader, folder = reader_of("llama"), tmp_path / "pushed"
    tuned(reader, folder, vocab_size=VOCAB_SIZE + 1, modules_to_save=ENDS)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{% for m in messages %}é {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    reading = reader.read(folder)
    pulled = pull("peft", reader, reading, tmp_path / "pulled")

    chat = [{"role": "user", "content": "an idea"}]
    found = AutoTokenizer.from_pretrained(pulled).apply_chat_template(chat)
    assert found["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    assert GenerationConfig.from_pretrained(pulled).eos_token_id == [0, VOCAB_SIZE]
    assert reader.read(pulled).adapter.header.text == reading.adapter.header.text


@pytest.mark.parametrize("format", ["gguf", "litert"])
def test_sampling_defaults_keep_it_from_no_format(reader_of, tmp_path, format):
    reader = reader_of("llama")
    text = reader.base.text.model_copy(update={"sampling": SamplingDefaults(top_k=5)})
    header = CanonicalHeader(tenant="acme", base_fingerprint=reader.base.fingerprint, text=text)
    write_canonical(header, [(Q, ModuleUpdate(**FACTORS))], tmp_path / "canonical")
    adapter, weights = CanonicalAdapter(tmp_path / "canonical"), BaseWeights(reader.base, None)
    export(format, adapter, reader.base, weights, reader.tokenizer, tmp_path / "pulled")
    assert any((tmp_path / "pulled").iterdir())


def test_special_tokens_go_too_though_the_template_names_none(reader, saved, tmp_path):
    (saved.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    pulled = pull("peft", reader, reader.read(saved.folder), tmp_path / "pulled")
    assert AutoTokenizer.from_pretrained(pulled).eos_token == "<|end|>"


def ones(*shape):
    return np.ones(shape, np.float32)


Q = "model.layers.0.self_attn.q_proj"
FACTORS = {"a": ones(2, 128), "b": ones(128, 2)}
DORA = {Q: ModuleUpdate(**FACTORS, gain=ones(128))}
BIASED = {Q: ModuleUpdate(**FACTORS, bias_delta=ones(128))}
EMBEDDING = {"a": ones(2, VOCAB_SIZE), "b": ones(128, 2)}
ON_EMBEDDING = {"model.embed_tokens": ModuleUpdate(**EMBEDDING)}
REPLACED = {"model.embed_tokens": ModuleUpdate(**EMBEDDING, replacement=ones(VOCAB_SIZE, 128))}
ON_MLP = {"model.layers.0.mlp.up_proj": ModuleUpdate(ones(2, 128), ones(192, 2))}


@pytest.fixture
def attempt(reader_of, tmp_path):
    def attempt(format, updates, **own_text):
        reader = reader_of("llama", **TIED)
        text = reader.base.text.model_copy(update=own_text) if own_text else None
        header = CanonicalHeader(tenant="acme", base_fingerprint=reader.base.fingerprint, text=text)
        write_canonical(header, updates.items(), tmp_path / "canonical")
        adapter, weights = CanonicalAdapter(tmp_path / "canonical"), BaseWeights(reader.base, None)
        export(format, adapter, reader.base, weights, reader.tokenizer, tmp_path / "pulled")

    yield attempt
    assert not list((tmp_path / "pulled").iterdir())


@pytest.mark.parametrize(
    ("format", "updates", "cause"),
    [
        ("gguf", DORA, "DoRA.*Pull it as PEFT"),
        ("gguf", BIASED, "biases"),
        ("gguf", ON_EMBEDDING, "the base ties"),
        ("litert", DORA, "DoRA.*Pull it as PEFT"),
        ("litert", ON_EMBEDDING, "the embedding"),
        ("litert", ON_MLP, "outside attention .on model.layers.0.mlp.up_proj"),
        ("peft", BIASED | ON_EMBEDDING, "both biases .* and LoRA on the embedding"),
        ("peft", REPLACED, "the base ties"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(attempt, format, updates, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        attempt(format, updates)


@pytest.mark.parametrize("format", ["gguf", "litert"])
@pytest.mark.parametrize("own_text", [{"tokenizer": "other"}, {"system_prompt": "Be brief."}])
def test_own_text_is_not_dropped_silently(attempt, format, own_text):
    with pytest.raises(InvalidRequestError, match="its own tokenizer"):
        attempt(format, {Q: ModuleUpdate(**FACTORS)}, **own_text)


def test_dora_asks_for_the_base_s_weights(attempt):
    with pytest.raises(WeightsNeededError):
        attempt("peft", DORA)
