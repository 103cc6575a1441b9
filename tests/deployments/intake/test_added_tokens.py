"""Which resized vocabularies need the built-in engine, with adapters as trainers save them."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import processors

from lorafleet_store.records import Feature
from tests.deployments.intake.answers import PROMPT, assert_answers_as, copy_of_base, logits, pull
from tests.deployments.intake.readers.peft.training import change_tensors, drop_tensors
from tests.models import (
    CHAT_TEMPLATE,
    VOCAB_SIZE,
    greedy,
    learn_by_heart,
    make_resized_adapter,
    make_tokenizer,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

UNUSED, ROWS = Feature.UNUSED_TOKENS, Feature.ROWS
ENDS = ["embed_tokens", "lm_head"]
ON_ENDS, BOTH = {"target_modules": ["q_proj", *ENDS]}, {Feature.EMBEDDING, Feature.HEAD}
RANDOM = {"mean_resizing": False}  # as transformers did before 4.46
PAD, WORD = {"pad_token": "<new>"}, {"extra_special_tokens": ["<new>"]}


def tokenizer_with(special, template=CHAT_TEMPLATE):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = template
    return tokenizer


def starting_each_prompt():
    tokenizer = tokenizer_with(WORD)
    framing = processors.TemplateProcessing("<new> $A", special_tokens=[("<new>", VOCAB_SIZE)])
    tokenizer.backend_tokenizer.post_processor = framing
    return tokenizer


# The rows that it adds, its tokenizer, its other settings, and what it then needs.
CASES = {
    "a pad token": (1, lambda: tokenizer_with(PAD), RANDOM, {UNUSED}),
    "a pad token, rounded up": (64, lambda: tokenizer_with(PAD), RANDOM, {UNUSED}),
    "a pad token under LoRA": (8, lambda: tokenizer_with(PAD), ON_ENDS, {UNUSED, *BOTH}),
    "only rounded up": (64, make_tokenizer, RANDOM, {UNUSED}),
    "a word at the mean": (1, lambda: tokenizer_with(WORD), {}, {UNUSED}),
    "a word at random": (1, lambda: tokenizer_with(WORD), RANDOM, {ROWS}),
    "a word under LoRA": (1, lambda: tokenizer_with(WORD), ON_ENDS, {ROWS, *BOTH}),
    "no tokenizer, under LoRA": (1, lambda: None, ON_ENDS, {ROWS, *BOTH}),
    "trainable": (1, lambda: None, {"trainable_token_indices": [VOCAB_SIZE]}, {ROWS}),
    "saved whole": (1, lambda: None, {"modules_to_save": ENDS}, {ROWS}),
    "a pad token that stops": (1, lambda: tokenizer_with(PAD | {"eos_token": "<new>"}), {}, {ROWS}),
    "in the template": (1, lambda: tokenizer_with(WORD, "<new>" + CHAT_TEMPLATE), {}, {ROWS}),
    "a template's variable": (
        1,
        lambda: tokenizer_with(PAD, "{{ pad_token }}" + CHAT_TEMPLATE),
        {},
        {ROWS},
    ),
    "before each prompt": (1, starting_each_prompt, {}, {ROWS}),
}


@pytest.mark.parametrize(("added", "tokenizer", "settings", "needs"), CASES.values(), ids=CASES)
def test_added_tokens_are_unused_only_for_a_reason(
    reader, tmp_path, added, tokenizer, settings, needs
):
    make_resized_adapter(reader.base_folder, tmp_path, VOCAB_SIZE + added, tokenizer(), **settings)
    adapter = reader.read(tmp_path).adapter
    assert adapter.features(reader.base) == needs
    assert adapter.vocab_size(reader.base) == VOCAB_SIZE + added


@pytest.mark.parametrize("family", ["gpt2", "phi"], ids=["tied", "with a bias"])
def test_a_16_bit_save_of_mean_rows_is_unused_and_stays_so_when_pulled(reader_of, tmp_path, family):
    reader, folder = reader_of(family), tmp_path / "pushed"
    targets = {"target_modules": ["c_fc", "fc1"]}
    make_resized_adapter(
        reader.base_folder, folder, VOCAB_SIZE + 1, tokenizer_with(WORD), **targets
    )
    change_tensors(folder, lambda tensors: {key: t.bfloat16() for key, t in tensors.items()})
    reading = reader.read(folder)
    again = reader.read(pull("peft", reader, reading, tmp_path / "pulled"))
    assert reading.adapter.features(reader.base) == again.adapter.features(reader.base) == {UNUSED}


@pytest.mark.parametrize(
    ("end", "needs"),
    [("lm_head", {Feature.HEAD}), ("embed_tokens", {Feature.EMBEDDING}), (None, set())],
)
def test_only_a_pad_token_can_do_without_its_rows(reader, tmp_path, end, needs):
    """PEFT saves only an end that has LoRA, if one has. Its older releases saved neither."""
    targets = {"target_modules": ["q_proj", end or "v_proj"]}
    make_resized_adapter(reader.base_folder, tmp_path, VOCAB_SIZE + 1, **targets)
    model = copy_of_base(reader.base_folder)
    model.resize_token_embeddings(VOCAB_SIZE + 1)
    expected = logits(PeftModel.from_pretrained(model, tmp_path))[:, :VOCAB_SIZE]
    if not end:
        drop_tensors(tmp_path, "embed_tokens|lm_head")

    tokenizer_with(PAD).save_pretrained(tmp_path)
    adapter = reader.read(tmp_path).adapter
    assert (adapter.features(reader.base), adapter.vocab_size(reader.base)) == (needs, VOCAB_SIZE)
    assert_answers_as(expected, reader, adapter)
    for tokenizer in (tokenizer_with(WORD), tokenizer_with(PAD, "<new>" + CHAT_TEMPLATE)):
        tokenizer.save_pretrained(tmp_path)
        assert "save_embedding_layers" in reader.refusal(tmp_path)


def test_a_changed_row_of_the_bases_is_not_hidden_by_an_unused_token(reader, tmp_path):
    def change_a_row(tensors):
        tensors["base_model.model.lm_head.weight"][7] += 1
        return tensors

    make_resized_adapter(reader.base_folder, tmp_path, VOCAB_SIZE + 1, tokenizer_with(PAD))
    change_tensors(tmp_path, change_a_row)
    assert ROWS in reader.read(tmp_path).adapter.features(reader.base)


def test_lora_can_learn_to_say_a_frozen_token_which_is_then_not_unused(reader, tmp_path):
    torch.manual_seed(0)
    model = copy_of_base(reader.base_folder)
    model.resize_token_embeddings(VOCAB_SIZE + 1, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(target_modules=["down_proj"]))
    learn_by_heart(model, PROMPT, [VOCAB_SIZE], learning_rate=0.01)
    assert greedy(model, PROMPT, 1).token_ids == [VOCAB_SIZE]

    model.save_pretrained(tmp_path)
    tokenizer_with(WORD).save_pretrained(tmp_path)
    assert reader.read(tmp_path).adapter.features(reader.base) == {ROWS}
