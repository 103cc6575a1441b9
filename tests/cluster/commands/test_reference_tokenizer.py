"""The rules that the shared fleet's base cannot show."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from lorafleet import Defaults
from lorafleet_cluster.commands.reference import ReferenceTokenizer, TrainerFiles

PIECES = ["</s>", "▁Hi", "▁there", "\n", "<think>", "</think>"]
HI, THERE, NEWLINE, OPEN, CLOSE = range(1, 6)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """With SentencePiece's spaces, and a template that tells of thinking."""
    base = tmp_path_factory.mktemp("base")
    backend = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(PIECES)}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(["<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{# <think> #}Hi"
    tokenizer.save_pretrained(base)
    LlamaConfig(eos_token_id=0).save_pretrained(base)
    return ReferenceTokenizer(
        TrainerFiles([]), base, AutoTokenizer.from_pretrained(base), Defaults()
    )


def test_only_a_completion_continues_its_prompt(reference):
    assert reference.split_answer([HI], [THERE, 0], is_chat=False) == ("", " there")
    assert reference.split_answer([HI], [THERE, 0], is_chat=True) == ("", "there")


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ([HI], [NEWLINE, OPEN, NEWLINE, HI, NEWLINE, CLOSE, NEWLINE, THERE], ("Hi", "there")),
        ([OPEN, NEWLINE], [HI, CLOSE, THERE], ("Hi", "there")),
        ([OPEN], [HI, THERE], ("Hi there", "")),
        ([OPEN, CLOSE, NEWLINE], [HI, CLOSE, THERE], ("", "Hi there")),
    ],
    ids=["whole", "opened by the prompt", "cut short", "switched off"],
)
def test_reasoning_comes_apart(reference, prompt, answer, expected):
    assert reference.split_answer(prompt, answer, is_chat=True) == expected
