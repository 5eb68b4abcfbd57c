"""The same question reaches the model as the same request, whichever front end it came through."""

import base64
import contextlib
import hashlib
import json

import openai
import pytest
from shardchat.models import conversation as pythons_types
from shardchat.models.backends.base import Backend

import shardchat
from tests.support import clips, pdfs, program
from tests.support.scripted import InProcess, Script
from tests.support.tab import Tab, picked

FOLLOW_UP = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "And?"}]


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def outline(request):
    """All that decides a request's prompt. A caption counts as the text that the model reads before its file."""

    def parts(message):
        for part in message.parts:
            if isinstance(part, str):
                yield part
            elif not part.selection.omitted:
                yield part.caption
                chosen = {name: getattr(part.selection, name) for name in ("start", "end", "pages", "crop")}
                options = {name: value for name, value in (chosen | vars(part.sampling)).items() if value}
                frames = [(digest(frame.path), frame.time) for frame in part.frames]
                yield {"name": part.name, "content": frames or digest(part.path), **options}

    return [
        {
            "role": message.role,
            "parts": [part for part in parts(message) if part],
            "calls": [(call.id, call.name, call.arguments) for call in message.tool_calls],
            "answers": message.tool_call_id,
            "reasoning": message.reasoning,
        }
        for message in request.with_system()
    ]


class Agreeable(Backend):
    """The Python API has its own copy of every class, so the scripted backend cannot serve it."""

    def start(self, report):
        self.model = "any"

    def submit(self, request, sink):
        sink(pythons_types.Delta("I see."))
        sink(pythons_types.Reply(text="I see."))
        return lambda: None

    def close(self):
        pass


class FrontEnds(contextlib.ExitStack):
    """Each way in, on backends that outline what reaches them while its files are still there."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.reached = []
        self.script = Script()
        self.server = self.enter_context(InProcess(folder / "data", self.scripted, media_dir=[folder / "media"]))
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("models.serving.manager.LocalBackend", lambda settings, *_: self.scripted(settings))
        patch.setattr("shardchat.models.serving.manager.LocalBackend", lambda one, *_: self.watched(Agreeable(one)))
        self.loaded = self.enter_context(shardchat.load(no_history=True))
        self.connected = self.enter_context(shardchat.connect(self.server.url, no_history=True))

    def scripted(self, settings, loader=None):
        return self.watched(self.script(settings, loader or self.server.state.loader))

    def watched(self, backend):
        submit = backend.submit

        def record(request, sink):
            self.reached.append(outline(request))
            return submit(request, sink)

        backend.submit = record
        return backend

    def latest(self, _answer=None):
        return self.reached.pop()

    def page(self, *questions):
        with Tab(self.server) as tab:
            for text, fields in questions:
                tab.ask(text, **fields)
        return self.latest()

    def ask(self, *words):
        return self.latest(program.run_json("ask", *words, "--no-history", here=True))

    def batch(self, *items):
        """Gives the requests in the order of the items, and the rows."""
        listed, output = self.folder / "list.jsonl", self.folder / "rows.jsonl"
        listed.write_text("".join(json.dumps(item) + "\n" for item in items))
        output.unlink(missing_ok=True)
        self.reached.clear()
        program.run("batch", listed, "--output", output, "--max-batch", 1, "--no-history", here=True)
        return list(self.reached), [json.loads(line) for line in output.read_text().splitlines()]

    def chat_completions(self, messages, **fields):
        return self.latest(self.server.chat(*messages, extra_body=fields))

    def responses(self, messages, **fields):
        return self.latest(
            self.server.client.responses.create(model="any", input=as_items(messages), extra_body=fields)
        )


def as_items(messages):
    """The same conversation, as the Responses API has it."""

    def parts(content):
        if not isinstance(content, list):
            return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return [one | {"type": "input_" + one["type"].removesuffix("_url")} for one in content]

    items = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": reasoning}]})
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": parts(message["content"])}
            items.append({"type": "function_call_output", **result})
        elif message["content"] is not None:
            items.append({"role": message["role"], "content": parts(message["content"])})
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": parts(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": call["id"], **function})
    return items


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ways")
    (media := folder / "media").mkdir()
    for seed in range(4):
        clips.photo(media / f"{seed}.png", seed)
    for seconds, name in enumerate(["a.mp4", "b.mp4", "20261225_082000.mp4", "20261225_082006.mp4"], start=4):
        clips.clip(media / name, seconds, (112, 84))
    pdfs.pdf(media / "book.pdf", 4)
    with FrontEnds(folder) as front_ends:
        yield front_ends


def located(value, media):
    """Makes URLs of the stand-ins in a case: `file:NAME`, `data:NAME`, and `frames:NAME,NAME`."""
    if isinstance(value, dict):
        return {name: located(one, media) for name, one in value.items()}
    if isinstance(value, list):
        return [located(one, media) for one in value]
    scheme, _, names = str(value).partition(":")
    if scheme == "file" and names:
        return (media / names).as_uri()
    if scheme in ("data", "frames") and names:
        encoded = ",".join(base64.b64encode((media / name).read_bytes()).decode() for name in names.split(","))
        return f"data:{'video/png' if scheme == 'frames' else 'application/octet-stream'};base64,{encoded}"
    return value


def asking(*parts):
    return [program.asking("What?", *parts)]


def video(url="file:a.mp4", **options):
    return {"type": "video_url", "video_url": {"url": url}, **options}


def frames(**options):
    return {"type": "video", "video": [f"data:{number}.png" for number in range(4)], **options}


def called(arguments, result):
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


def files_of(request):
    return [part for message in request for part in message["parts"] if isinstance(part, dict)]


def times_of(request):
    return [time for _, time in files_of(request)[0]["content"]]


def options_of(request):
    return [{name: one[name] for name in one.keys() - {"name", "content"}} for one in files_of(request)]


def texts_of(request):
    return [part for message in request for part in message["parts"] if isinstance(part, str)]


SIZES = {"min_pixels": 3000, "max_pixels": 9000}
RESIZED = {"resized_width": 56, "resized_height": 84}
RATES = {"fps": 1, "min_frames": 2, "max_frames": 3, "total_pixels": 20000}
# Each has the messages, what to look at in the request, and what that must be.
CONVERSATIONS = {
    "frames at a rate": (asking(frames(fps=0.1)), times_of, [0, 10, 20, 30]),
    "frames at an uneven rate": (asking(frames(sample_fps=3)), times_of, [0, 0.333333, 0.666667, 1]),
    "frames at no rate": (asking(frames(start=0.5, max_frames=2)), times_of, [0, 0.5, 1, 1.5]),
    "frames in one URL": (asking(video("frames:0.png,1.png,2.png", fps=4)), times_of, [0, 0.25, 0.5]),
    "rates and sizes": (asking(video(**RATES, **SIZES)), options_of, [RATES | SIZES]),
    "a count and a size": (
        asking(video(nframes=3, video_start="0:01", video_end=3, **RESIZED)),
        options_of,
        [{"min_frames": 3, "max_frames": 3, "is_even": True, "start": 1, "end": 3, "size": (56, 84)}],
    ),
    "pictures": (
        asking(
            {"type": "image_url", "image_url": {"url": "data:0.png", "detail": "low"}},
            {"type": "image", "image": "file:1.png", "crop": [1, 2, 30, 40], **SIZES},
        ),
        options_of,
        [{"max_pixels": 512 * 512}, {"crop": (1, 2, 30, 40), **SIZES}],
    ),
    "a document": (
        asking({"type": "file", "file": {"filename": "lease.pdf", "file_data": "data:book.pdf"}, "pages": "2-3"}),
        lambda request: [(one["name"], one["pages"]) for one in files_of(request)],
        [("lease.pdf", "2-3")],
    ),
    "two videos": (
        asking(video(crop=[0, 0, 56, 56]), video("data:b.mp4", start=1, end=2), frames(filename="door")),
        texts_of,
        [
            'Video 1 of 3, "a.mp4", starts at 0:00.\n',
            'Video 2 of 3, "attachment 2", starts at 0:04. It is shown from 0:05 to 0:06.\n',
            'Video 3 of 3, "door", starts at 0:09.\n',
            *("What?", "I see.", "And?"),
        ],
    ),
    "tools given data": (
        called({"a": True, "猫": None}, {"found": [True]}),
        lambda request: [request[1]["calls"], request[1]["reasoning"], request[2]["parts"]],
        [[("c1", "look", '{"a": true, "猫": null}')], "Hm.", ['{"found": [true]}']],
    ),
    "a tool's picture": (
        called('{"a":1}', [{"type": "text", "text": "Here"}, {"type": "image", "image": "file:0.png"}]),
        lambda request: [request[2]["answers"], files_of(request)[0]["name"]],
        ["c1", "0.png"],
    ),
    "system prompts and several texts": (
        [
            {"role": "developer", "content": "Be brief."},
            *asking({"type": "text", "text": "First"}),
            {"role": "system", "content": "Be kind."},
        ],
        lambda request: [(message["role"], message["parts"]) for message in request[:3]],
        [("system", ["Be brief."]), ("user", ["First", "What?"]), ("system", ["Be kind."])],
    ),
}


@pytest.mark.parametrize("case", CONVERSATIONS)
def test_messages_reach_the_model_alike(ways, case):
    given, look_at, expected = CONVERSATIONS[case]
    messages = [*located(given, ways.folder / "media"), *FOLLOW_UP]
    first = ways.chat_completions(messages)
    assert look_at(first) == expected
    assert ways.responses(messages) == first
    assert ways.latest(ways.loaded.chat(messages[:-1]).ask("And?")) == first
    assert ways.latest(ways.connected.chat(messages[:-1]).ask("And?")) == first
    listed = [{"messages": messages}, {"body": {"messages": messages}}, {"body": {"input": as_items(messages)}}]
    requests, rows = ways.batch(*listed)
    assert requests == [first] * 3 and "had no effect" not in str(rows)


@pytest.mark.parametrize("case", [case for case in CONVERSATIONS if case != "pictures" and "tool's" not in case])
def test_a_chats_messages_can_be_sent_again(ways, case):
    """The names of pictures are not kept, since the model is not told them."""
    messages = [*located(CONVERSATIONS[case][0], ways.folder / "media"), *FOLLOW_UP]
    written = json.loads(json.dumps(ways.loaded.chat(messages).messages))
    assert ways.chat_completions(written) == ways.chat_completions(messages)


def test_a_requests_options_for_its_media_hold_in_a_batch(ways):
    messages = located(asking(frames(), video()), ways.folder / "media")
    fields = {"mm_processor_kwargs": {"fps": [0.1, 1], "max_pixels": 9000}}
    first = ways.chat_completions(messages, **fields)
    assert times_of(first) == [0, 10, 20, 30] and options_of(first)[1] == {"fps": 1, "max_pixels": 9000}
    assert ways.responses(messages, **fields) == first
    assert ways.batch({"body": {"messages": messages, **fields}})[0] == [first]


def test_each_form_of_a_list_takes_frames_options_and_calls(ways):
    paths = [f"media/{number}.png" for number in range(4)]
    call = {"name": "look", "arguments": {"a": True}}
    turns = [("human", "Look"), ("function_call", call), ("observation", [{"a": None}]), ("human", "And?")]
    requests, _ = ways.batch(
        {"video": paths, "fps": 0.1, "prompt": "What?"},
        {"video": paths, "messages": asking({"type": "video", "fps": 0.1})},
        {"conversations": [{"from": role, "value": value} for role, value in turns]},
    )
    assert [times_of(request) for request in requests[:2]] == [[0, 10, 20, 30]] * 2
    assert texts_of(requests[2])[1:3] == ['{"name": "look", "arguments": {"a": true}}', '[{"a": null}]']


def test_a_range_leaves_each_video_its_own_crop_and_says_what_it_misses(ways):
    parts = video(crop=[0, 0, 56, 56]), video("file:b.mp4", crop=[8, 8, 40, 40])
    messages = [*located(asking(*parts), ways.folder / "media"), *FOLLOW_UP]
    [request, _], [_, row] = ways.batch({"messages": messages, "start": 3}, {"messages": messages, "start": 5})
    assert options_of(request) == [{"start": 3, "crop": (0, 0, 56, 56)}, {"crop": (8, 8, 40, 40)}]
    assert ways.latest(ways.loaded.chat(messages[:-1]).ask("And?", start=3)) == request
    assert "'a.mp4' was left out" in str(row["notes"])


# Each has the files, the question's options, what each file then has, and the start of the first text.
QUESTIONS = {
    "one video": (["a.mp4"], {"start": 1, "end": 2}, [{"start": 1, "end": 2}], "What?"),
    "two videos": (["a.mp4", "0.png", "b.mp4"], {}, [{}, {}, {}], 'Video 1 of 2, "a.mp4", starts at 0:00.'),
    "a range across": (["a.mp4", "b.mp4"], {"start": 3, "end": 6}, [{"start": 3}, {"end": 2}], "Video 1 of 2"),
    "a range that misses one": (["a.mp4", "b.mp4"], {"start": 5}, [{"start": 1}], "Video 2 of 2"),
    "times of day": (
        ["20261225_082000.mp4", "20261225_082006.mp4"],
        {"start": "8:20:04", "end": "8:20:08"},
        [{"start": 4}, {"end": 2}],
        'Video 1 of 2, "20261225_082000.mp4", starts at 0:00 (time of day 2026-12-25 08:20:00).',
    ),
    "a time of day in one video": (["20261225_082000.mp4"], {"start": "8:20:04"}, [{"start": 4}], "What?"),
    "a clock": (["a.mp4"], {"clock": "9:00"}, [{}], 'The video, "a.mp4", starts at 0:00 (time of day 09:00:00).'),
    "pages and a crop": (
        ["book.pdf", "a.mp4"],
        {"pages": "2", "crop": (0, 0, 56, 56), "end": 2},
        [{"pages": "2", "crop": (0, 0, 56, 56)}, {"end": 2, "crop": (0, 0, 56, 56)}],
        "What?",
    ),
    "a system prompt": (["0.png"], {"system": "Be brief."}, [{}], "Be brief."),
}


@pytest.mark.parametrize("case", QUESTIONS)
def test_a_question_about_files_reaches_the_model_alike(ways, case):
    names, options, selections, opening = QUESTIONS[case]
    paths = [ways.folder / "media" / name for name in names]
    first = ways.latest(ways.loaded.ask("What?", *paths, **options))
    assert options_of(first) == selections and texts_of(first)[0].startswith(opening)
    assert ways.latest(ways.connected.ask("What?", *paths, **options)) == first
    assert ways.batch({"files": [*map(str, paths)], "prompt": "What?", **options})[0] == [first]

    flags = [word for path in paths for word in ("--attach", path)]
    for name, value in options.items():
        flag = {"start": "--from", "end": "--to"}.get(name, f"--{name}")
        flags += [flag, ",".join(map(str, value)) if name == "crop" else value]
    assert ways.ask("What?", *flags) == first

    marked = {name: options[name] for name in ("crop", "clock") if name in options}
    fields = {name: str(options[name]) for name in ("start", "end", "pages") if name in options}
    fields["files"] = [file | {"selection": marked} for file in picked(*paths)]
    if "system" in options:
        fields["generation"] = {"system": options["system"]}
    assert ways.page(("What?", fields)) == first

    if len(selections) == len(paths) and "clock" not in options:  # the API can give neither a clock nor an unseen file
        parts = [
            {"type": "file", "file_url": path.as_uri(), **own} for path, own in zip(paths, selections, strict=True)
        ]
        system = [{"role": "system", "content": options["system"]}] if "system" in options else []
        assert ways.chat_completions(system + asking(*parts)) == ways.responses(system + asking(*parts)) == first


def test_a_range_and_pages_are_for_the_latest_files_that_they_suit(ways):
    turns = [["20261225_082000.mp4"], ["book.pdf", "b.mp4", "a.mp4"], ["0.png"]]
    turns = [[ways.folder / "media" / name for name in names] for names in turns]
    options = {"start": "4", "end": "6", "pages": "3"}

    def questions(request):
        return [message for message in request if message["role"] == "user"]

    asked = [("What?", {"files": picked(*paths)}) for paths in turns]
    asked[-1][1].update(options)
    first = questions(ways.page(*asked))
    assert options_of(first) == [{}, {"pages": "3"}, {"start": 4}, {"end": 1}, {}]
    for model in (ways.loaded, ways.connected):
        chat = model.chat()
        for paths in turns[:-1]:
            chat.ask("What?", *paths)
        assert questions(ways.latest(chat.ask("What?", *turns[-1], **options))) == first
    messages = [asking(*({"type": "file", "file": str(path)} for path in paths))[0] for paths in turns]
    assert ways.batch({"messages": messages, **options})[0] == [first]


def test_another_shardchats_reply_counts_the_files_that_a_range_left_out(ways):
    reply = ways.connected.ask("What?", ways.folder / "media/a.mp4", ways.folder / "media/b.mp4", start=5)
    assert [(one.index, one.timestamps[0]) for one in reply.media] == [(1, 1)] and "of 'b.mp4'" in str(reply.notes)


def test_an_empty_range_is_not_taken_for_the_whole_video_on_another_shardchat(ways):
    chat = ways.connected.chat(located(asking(video(end=0)), ways.folder / "media"))
    with pytest.raises(shardchat.Error, match="holds nothing"):
        chat.ask("And?")


def test_a_server_between_adds_no_second_caption(ways):
    paths = [word for name in ("a.mp4", "b.mp4") for word in ("--attach", ways.folder / "media" / name)]
    texts = texts_of(ways.ask("What?", *paths, "--backend", ways.server.url))
    assert [text[:12] for text in texts if text.startswith("Video")] == ["Video 1 of 2", "Video 2 of 2"]


def test_a_questions_bounds_go_to_another_shardchat_and_yield_to_a_parts_own(ways):
    messages = located(asking(video(min_frames=6), video(max_pixels=4000, fps=2)), ways.folder / "media")
    request = ways.latest(ways.connected.chat(messages).ask("And?", max_frames=4, max_pixels=9000, fps=1))
    assert options_of(request) == [
        {"min_frames": 6, "max_frames": 6, "max_pixels": 9000, "fps": 1},
        {"max_frames": 4, "max_pixels": 4000, "fps": 2},
    ]


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        (asking(video(fps=0)), "fps"),
        (asking(video(resized_width=56)), "go together"),
        (asking({"type": "image", "image": "file:0.png", "start": 1}), "Only a video part"),
        (asking({"type": "video", "video": []}), "is empty"),
        (asking({"type": "input_audio", "input_audio": {}}), "type 'audio'"),
        ([{"role": "narrator", "content": "Once"}], "role 'narrator'"),
    ],
)
def test_a_bad_message_is_refused_in_the_same_words(ways, messages, said):
    messages = located(messages, ways.folder / "media")
    with pytest.raises(openai.BadRequestError, match=said) as in_api:
        ways.chat_completions(messages)
    with pytest.raises(shardchat.Error) as in_python:
        ways.loaded.chat(messages)
    _, [row, _] = ways.batch({"messages": messages}, {"prompt": "Hi"})
    assert str(in_python.value) == row["error"] == in_api.value.body["message"]


def test_a_file_id_is_unknown_to_the_api_and_means_nothing_elsewhere(ways):
    messages = asking({"type": "file", "file": {"file_id": "f"}})
    with pytest.raises(openai.NotFoundError, match="no file 'f'"):
        ways.chat_completions(messages)
    with pytest.raises(shardchat.Error, match="file_id means nothing") as in_python:
        ways.loaded.chat(messages)
    _, [row, _] = ways.batch({"messages": messages}, {"prompt": "Hi"})
    assert str(in_python.value) == row["error"]
