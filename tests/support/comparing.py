"""The engine's answers, batches and memory, held against stock transformers and against the plan."""

import functools

from models.engine.groups import Pipeline
from tests.support import stock
from tests.support.harness import running, said, user

STORY = "The quick brown fox jumps over the lazy dog, 1 2 3. "
LONG_TEXT = "The quick brown fox jumps over the lazy dog, 1 2 3. " * 18  # more than one chunk
TOKENS = 8


def assert_like_stock(folder, questions, replies):
    for question, reply in zip(questions, replies, strict=True):
        assert reply.ids == stock.answer(folder, [question], reply.media, reply.completion_tokens)[1]


def watch_batches(model):
    """The size of each decode step from now on, which is never split into groups."""
    model.engine.pipeline = Pipeline((1.0,), token_cost=0)
    sizes, decode = [], model.runner.decode
    model.runner.decode = lambda sequences: sizes.append(len(sequences)) or decode(sequences)
    return sizes


def mixed_questions(model, files):
    if model.engine.family.sees == "nothing":
        return [user("One?"), user(STORY * 4), user("Three, and a few words more?")]
    return [user(files["wide"], "One?"), user(STORY * 4), user(files["clip"], "Three?")]


reference = functools.cache(stock.answer)  # stock runs once for all the numbers of cards


def ask_like_stock(model, folder, *messages):
    reply = model.ask(*messages, tokens=TOKENS)
    assert (reply.prompt_tokens, reply.ids) == reference(folder, messages, tuple(reply.media), TOKENS)
    assert reply.text == stock.text(folder, reply.ids)
    return reply


def conversation(model, folder, files):
    """Text, pictures, a video and later turns, each against stock. Returns the last reply."""
    first = ask_like_stock(model, folder, question := user(LONG_TEXT))
    if model.engine.family.sees == "nothing":
        return ask_like_stock(model, folder, question, said(first), user("And then?"))
    one, other = (ask_like_stock(model, folder, user(files[name], "What is this?")) for name in ("photo", "other"))
    assert one.ids != other.ids, "the answer must depend on the picture"
    ask_like_stock(model, folder, user(files["wide"], "and", files["wide"], "Compare them."))
    first = ask_like_stock(model, folder, question := user(files["clip"], "Describe the video."))
    ask_like_stock(model, folder, user(files["wide"], "Someone else's question."))
    second = ask_like_stock(model, folder, *(turns := (question, said(first), user("And then?"))))
    # InstructBLIP's features follow the prompt, so only a retry finds them again.
    return ask_like_stock(model, folder, *turns) if "instructblip" in folder.name else second


def assert_planned_truly(model, machine):
    for share, card in zip(model.plan.shares, machine.cards, strict=True):
        assert card.used <= 1.01 * (share.weights + share.vision_copy + share.graphs)
        assert share.weights + share.vision_copy <= 1.1 * card.used and card.peak_ever <= share.planned


def assert_answers_as(twin, folder, question, **options):
    with running(folder, gpus="cpu", **options) as model:
        reply = model.ask(question, tokens=4)
    assert (reply.prompt_tokens, reply.ids) == stock.answer(twin, [question], reply.media, 4)
