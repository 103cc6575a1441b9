import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.inference.detokenizer import MAX_PENDING, Decoder
from lorafleet_cluster.gateway.inference.postprocess import Echo, OutputProcessor
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.inference.tool_parsers import ToolParser
from lorafleet_cluster.gateway.request import Chat, GenerationOptions
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.protocol import EngineOutput, EngineRequest, Token
from lorafleet_store.records import TextFormat


def codec_of(tokenizer, template=None):
    text = TextFormat(tokenizer="", chat_template=template, special_tokens={}, stop_token_ids=())
    return ModelTokenizer(tokenizer, text, TimeSlicer(), Share("t"))


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return codec_of(tokenizer)


def sentencepiece():
    """Llama 2's kind: it strips a leading space, and falls back on bytes."""
    pieces = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return codec_of(tokenizer)


def ids(codec, text):
    return codec.tokenizer.encode(text).ids


def stream(
    codec, prompt, token_ids, stop=(), size=1, reader=None, ending="length", skip=None, **kinds
):
    request = EngineRequest("r", "t", None, tuple(prompt), 99)
    options = GenerationOptions(stop=stop, skip_special_tokens=skip)
    answer, parts = OutputProcessor(0, request, codec, options, reader or ToolParser(), **kinds), []

    async def run():
        for start in range(0, len(token_ids), size):
            tokens = tuple(Token(i, -1.0) for i in token_ids[start : start + size])
            is_last = start + size >= len(token_ids)
            parts.append(await answer.add(EngineOutput(tokens, ending if is_last else None)))
            if parts[-1].finished:
                break

    asyncio.run(run())
    return parts


TEXTS = st.text("ab é字👋", min_size=1, max_size=12)


@pytest.mark.parametrize("codec", [byte_level(), sentencepiece()], ids=["bytes", "sentencepiece"])
@settings(derandomize=True, deadline=None)
@given(prompt=TEXTS, text=TEXTS, size=st.integers(1, 5))
def test_parts_join_into_the_text_and_never_cut_a_character(codec, prompt, text, size):
    parts = stream(codec, ids(codec, prompt), ids(codec, text), size=size)
    assert "".join(part.text for part in parts) == text
    tokens = [token for part in parts for batch in part.logprobs.batches() for token in batch]
    assert b"".join(parts[0].logprobs.token_bytes(token.id) for token in tokens) == text.encode()


@settings(derandomize=True, deadline=None)
@given(text=TEXTS, stop=st.text("ab👋", min_size=1, max_size=3), size=st.integers(1, 5))
def test_nothing_of_a_stop_string_is_sent(text, stop, size):
    codec = byte_level()
    parts = stream(codec, [1], ids(codec, text), [stop], size)
    before, found, _ = text.partition(stop)
    assert "".join(part.text for part in parts) == before
    assert parts[-1].finished.reason == ("stop" if found else "length")
    assert parts[-1].finished.output_tokens == len(ids(codec, before + found))


def test_an_answer_completes_the_prompts_last_character():
    codec = byte_level()
    token_ids = ids(codec, "a👋b")
    assert "".join(part.text for part in stream(codec, token_ids[:3], token_ids[3:])) == "👋b"


def straddling():
    """Its last token ends one 字 and begins the next."""
    tokenizer = byte_level().tokenizer
    first, second, third = tokenizer.encode("字").tokens
    tokenizer.model = models.BPE(tokenizer.get_vocab() | {second + third + first: 256}, [])
    first, *rest = tokenizer.encode("字").ids
    return codec_of(tokenizer), [first, *[256] * 3 * MAX_PENDING, *rest]


def invalid_bytes():
    codec = byte_level()
    return codec, ids(codec, "字")[:1] * 3 * MAX_PENDING + ids(codec, "a")


@pytest.mark.parametrize("case", [straddling, invalid_bytes])
def test_a_long_run_of_unfinished_characters_is_not_kept_back(case):
    codec, token_ids = case()
    texts = [part.text for part in stream(codec, [1], token_ids)]
    assert "".join(texts) == codec.decode(token_ids)
    assert texts[MAX_PENDING - 1]


def test_a_long_run_of_special_tokens_keeps_the_next_space():
    codec = sentencepiece()
    codec.tokenizer.add_special_tokens(["<s>"])
    parts = stream(codec, ids(codec, "a"), ids(codec, "<s>" * 2 * MAX_PENDING + " b"))
    assert "".join(part.text for part in parts) == " b"


@pytest.mark.parametrize(("stands_alone", "text"), [(True, "b a"), (False, " b a")])
def test_sentencepieces_first_space_is_kept_only_where_text_is_continued(stands_alone, text):
    codec = sentencepiece()
    parts = stream(codec, ids(codec, "a"), ids(codec, " b a"), stands_alone=stands_alone)
    assert "".join(part.text for part in parts) == text


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "a b a"),
        ({"skip": False}, "a<s> b<t> a"),
        ({"stop": ["<t>"]}, "a b"),
        ({"stop": ["b<t> "], "skip": True}, "a "),
    ],
)
def test_special_tokens_are_text_if_asked_for_or_named_by_a_stop_string(options, text):
    codec = sentencepiece()
    codec.tokenizer.add_special_tokens(["<s>", "<t>"])
    parts = stream(codec, ids(codec, "a"), ids(codec, "a<s> b<t> a"), **options)
    assert "".join(part.text for part in parts) == text


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")],
)
async def test_a_chat_that_cannot_be_rendered_is_the_callers_error(template, cause):
    codec = codec_of(byte_level().tokenizer, template)
    with pytest.raises(InvalidRequestError, match=cause):
        await codec.encode(Chat([{"role": "user", "content": ""}]))


@pytest.mark.parametrize("codec", [byte_level(), sentencepiece()], ids=["bytes", "sentencepiece"])
async def test_an_echo_places_each_token_in_the_text(codec):
    start = codec.tokenizer.get_vocab_size()
    codec.tokenizer.add_special_tokens(["<s>"])
    echo = Echo(Decoder(codec), "a é b")
    await echo.make([Token(i) for i in (start, *ids(codec, "a é b"))])
    assert echo.text == "a é b"
    (tokens,) = echo.logprobs.batches()
    assert [token.text_offset for token in tokens] == [0, 0, 1, 2, 2, 3, 4]
