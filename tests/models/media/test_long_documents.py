"""Documents with more pages than a model can be shown: page by page, or the pages that a question needs."""

from pathlib import Path

import pytest
from PIL import Image

import shardchat
from models.index import words
from tests.support import index_model, pdfs
from tests.support.batches import outline


@pytest.mark.slow
def test_each_page_becomes_markdown_with_a_mark_for_a_bad_page_and_resumes(batch_server):
    Path("scans/old").mkdir(parents=True)
    pdfs.pdf(Path("scans/old/a.pdf"), 40)
    data = pdfs.pdf(damaged := Path("scans/b.pdf"), 3).read_bytes()
    damaged.write_bytes(data.replace(b"5 0 obj\n<< /Type /Page ", b"5 0 obj\n(( /Type /Page "))
    Image.new("RGB", (64, 64)).save("scans/b.png")
    batch_server.answer = lambda body: f"```markdown\n{outline(body).split(':')[1].strip()}\n```"
    batch_server.batch("scans", "--each-page", output="text", status=1)
    assert sorted(str(path) for path in Path("text").rglob("*.md")) == ["text/b.md", "text/b.png.md", "text/old/a.md"]
    lines = [line for line in Path("text/old/a.md").read_text().splitlines() if line.startswith("Page")]
    assert lines == [f"Page {number} of 40 (a.pdf)" for number in range(1, 41)]
    assert "(b.pdf)\n\n<!-- page 2 -->\n\n> **Page 2 could not be read.**" in Path("text/b.md").read_text()

    Path("text/old/a.md").write_text("Corrected by hand")
    damaged.write_bytes(data)
    batch_server.batch("scans", "--each-page", output="text")
    assert len(batch_server.streams) == 3 and "could not" not in Path("text/b.md").read_text()
    assert Path("text/old/a.md").read_text() == "Corrected by hand"

    Path("mine.md").write_text("Mine")
    assert (
        "--overwrite" in batch_server.batch("scans", "--each-page", output="mine.md", status=2)
        and not batch_server.streams
    )
    batch_server.batch("scans", "--each-page", "--pages", "2-3", output="all.md")
    assert [line for line in Path("all.md").read_text().splitlines() if line.startswith("#")] == [
        "# b.pdf",
        "# b.png",
        "# old/a.pdf",
    ]
    assert [row["page"] for row in batch_server.batch("scans/b.pdf", "--each-page", output="out.csv")] == [
        "1",
        "2",
        "3",
    ]


def test_a_row_with_pages_left_out_says_so_and_is_counted(batch_server):
    pdfs.pdf(Path("data/pics/long.pdf"), 40)
    for _ in range(2):
        *whole, row = batch_server.batch("data/pics", "--prompt", "Sum it up")
        assert (row["partial"], row["pages_read"]) == (True, "1-32") and "partial" not in whole[0]
        assert " ".join(batch_server.result.stderr.split()).endswith("left out: 1. --each-page reads every page.")


def test_a_question_gets_its_pages_and_a_follow_up_chooses_again(batch_server):
    texts = [f"The tenant and the landlord agree on clause {n}." for n in range(400)]
    texts[349], texts[76] = "Parking permits cost 40 euros.", "Dogs and cats are not allowed."
    lease = pdfs.pdf(Path("lease.pdf"), 400, texts=texts)
    with shardchat.connect(batch_server.url, api_key="none", context=8192) as model:

        def shown(reply):
            return [one.page for one in reply.media]

        first = (chat := model.chat()).ask("What does a permit for parking cost the tenant?", lease)
        assert 350 in shown(first) == sorted(shown(first))
        assert any("chosen by the question" in one for one in first.notes)
        assert 77 in shown(second := chat.ask("May I keep a dog?")) and 350 not in shown(second)
        assert shown(chat.ask("Why?")) == shown(second) and 123 in shown(chat.ask("And page 123?"))
        assert max(shown(model.ask("Parking or dogs?", lease, pages="1-100"))) <= 100
        assert shown(model.ask("Summarize this document.", lease))[:3] == [1, 2, 3]
        assert shown(model.ask("Parking?", lease, sampling="even"))[:3] == [1, 2, 3]


def test_words_without_spaces_find_their_page():
    texts = {1: "本合同自签字之日起生效。", 2: "其他事项。", 3: "附件。", 4: "停车许可证每月四十元。"}
    assert words.best_pages(texts, ["停车要多少钱？"])[0] == 4 and words.best_pages(texts, ["?"]) == []


@pytest.mark.slow
def test_a_scan_without_text_gets_its_pages_from_the_index(batch_server, checkpoint):
    scenes = [index_model.scene(index_model.COLOURS["blue"] if number == 37 else None) for number in range(1, 41)]
    scenes[0].save("scan.tiff", save_all=True, append_images=scenes[1:])
    with shardchat.connect(batch_server.url, api_key="none", index_model=checkpoint("siglip")) as model:
        assert 37 in [one.page for one in model.ask("What is blue?", "scan.tiff").media]
