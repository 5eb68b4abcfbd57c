"""The spool reads a request as `json.loads` does, and takes out only the media."""

import asyncio
import base64
import contextlib
import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import UserError
from webapp.media.spool import Spool

CONTENT = st.binary(min_size=6, max_size=3000)
LOOK_ALIKES = st.sampled_from(["data:image/png;base64,AAAA", '"url": "data:image/png;base64,AAAA"', "url", "\\", "猫"])
OTHER = st.recursive(
    st.none() | st.integers() | st.text(max_size=8) | LOOK_ALIKES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["url", "image_url", "content", "messages", "*", "a/b"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def encoded(data, header="data:image/png;base64,"):
    return header + base64.b64encode(data).decode()


SHAPES = {
    "nested": lambda data, as_text: {"image_url": {"url": as_text(data)}, "type": "image_url"},
    "flat": lambda data, as_text: {"type": "video", "video": as_text(data)},
    "listed": lambda data, as_text: {"type": "video", "video": [as_text(data), as_text(data[::-1])]},
    "file": lambda data, as_text: {
        "type": "file",
        "file": {"filename": encoded(b"abc"), "file_data": as_text(data, "")},
    },
    "link": lambda data, _: {"type": "image_url", "image_url": {"url": "file:///猫/" + data.hex()}},
}


def spooled(body, sizes, folder):
    async def chunks():
        places = itertools.takewhile(lambda place: place < len(body), itertools.accumulate(itertools.cycle(sizes)))
        for start, end in itertools.pairwise([0, *places, len(body)]):
            yield body[start:end]

    def restored(value):
        if isinstance(value, dict):
            return {key: restored(one) for key, one in value.items()}
        if isinstance(value, list):
            return [*map(restored, value)]
        if value in spool.frames:
            return tuple(path.read_bytes() for path in spool.frames[value])
        return spool.files[value].read_bytes() if value in spool.files else value

    with contextlib.closing(Spool(folder, 10**6, 64)) as spool:
        return restored(json.loads(asyncio.run(spool.read(chunks()))))


@given(
    st.lists(st.tuples(st.sampled_from(list(SHAPES)), CONTENT), max_size=3),
    OTHER,
    st.sampled_from(["", "/", "+=", "dalu", "/,;:"]),
    st.lists(st.integers(1, 700), min_size=1, max_size=4),
    st.sampled_from([None, 30]),
)
def test_only_media_is_spooled_however_it_is_escaped_and_cut(tmp_path_factory, media, other, escaped, sizes, indent):
    def request(as_text):
        parts = [{"type": "text", "text": encoded(b"abc")}, *(SHAPES[shape](data, as_text) for shape, data in media)]
        return {"stop": [encoded(b"abc")], "tools": other, "messages": [{"content": parts, "name": other}], "": other}

    def escape(string):
        return re.sub(r"\\u....|\\.|.", lambda one: f"\\u{ord(one[0]):04x}" if one[0] in escaped else one[0], string[0])

    text = re.sub(r'"(\\.|[^"\\])*"', escape, json.dumps(request(encoded), indent=indent, ensure_ascii=bool(indent)))
    assert json.loads(text) == request(encoded)
    assert spooled(text.encode(), sizes, tmp_path_factory.getbasetemp()) == request(lambda data, *_: data)


@given(st.lists(CONTENT, min_size=1, max_size=4), st.integers(1, 900))
def test_frames_in_one_url_are_parted_at_their_commas(tmp_path_factory, frames, size):
    url = "data:video/jpeg;base64," + ",".join(base64.encodebytes(frame).decode() for frame in frames)
    body = json.dumps({"messages": [{"content": [{"video_url": {"url": url}}]}]}).encode()
    [part] = spooled(body, [size], tmp_path_factory.getbasetemp())["messages"][0]["content"]
    assert part["video_url"]["url"] == tuple(frames)


@pytest.mark.parametrize("text", ["AA=AAAAAAAAA", "AAAA*AAA", "A", "AAAA猫", "AAAA\\u12zz"])
def test_what_is_not_base64_is_refused(text, tmp_path):
    body = '{"messages": [{"content": [{"image": "data:;base64,' + text + '"}]}]}'
    with pytest.raises(UserError, match=r"base64|not JSON"):
        spooled(body.encode(), [3], tmp_path)
