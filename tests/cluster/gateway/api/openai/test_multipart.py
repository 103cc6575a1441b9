import random

import httpx
import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.api.openai.multipart import MAX_OTHER_BYTES, UploadForm

TYPE = "multipart/form-data; boundary=edge"


def encode(*parts):
    """Has httpx write a form of these names and values, with a file for each that is bytes."""
    files = [(name, ("é.jsonl" if isinstance(v, bytes) else None, v)) for name, v in parts]
    return httpx.Request("POST", "/", files=files, headers={"content-type": TYPE}).read()


async def read(pieces, content_type=TYPE):
    async def body():
        for piece in pieces:
            yield piece

    form = UploadForm(content_type, body())
    name = await form.open_file()
    early = dict(form.fields)
    content = b"".join([chunk async for chunk in form.chunks()])
    assert early.items() <= form.fields.items()
    return name, content, form.fields


async def test_a_form_reads_the_same_in_any_order_and_however_it_is_cut():
    rng, fields = random.Random(0), {"purpose": "batch", "a[b]": "36é0", "empty": ""}
    for _ in range(300):
        content = b"".join(
            rng.choices([b"\r\n", b"--", b"edg", b"\xff", b"{}"], k=rng.randrange(40))
        )
        body = encode(*rng.sample([*fields.items(), ("file", content)], 4))
        cuts = sorted(rng.choices(range(len(body)), k=rng.choice([0, 2, 200])))
        pieces = [body[i:j] for i, j in zip([0, *cuts], [*cuts, None], strict=True)]
        assert await read(pieces) == ("é.jsonl", content, fields)


async def test_a_form_that_is_cut_short_anywhere_is_refused():
    body = encode(("file", b"one\r\ntwo\r\n"), ("purpose", "batch")).removesuffix(b"\r\n")
    for end in range(len(body)):
        with pytest.raises(InvalidRequestError, match="cut short"):
            await read([body[:end]])


@pytest.mark.parametrize(
    ("body", "content_type", "said"),
    [
        (b"{}", "application/json", "^Send a multipart form"),
        (b"", "multipart/form-data", "^Send a multipart form"),
        (b"--edge\r\n\0\r\n", TYPE, "malformed"),
        (encode(("purpose", "batch")), TYPE, "has no file"),
        (encode(("file", b"a"), ("file", b"b")), TYPE, "twice"),
        (encode(("a", "1"), ("file", b"b"), ("a", "2")), TYPE, "twice"),
        (encode(("file", b"a"), ("rows", bytes(MAX_OTHER_BYTES))), TYPE, "outside its field"),
    ],
    ids=range(7),
)
async def test_a_wrong_form_is_refused(body, content_type, said):
    with pytest.raises(InvalidRequestError, match=said):
        await read([body], content_type)
