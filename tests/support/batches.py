"""A server for a batch to ask, and the rows that the batch writes."""

import csv
import io
import json
from pathlib import Path

import pytest

from tests.support import clips, program
from tests.support.stand_in import StandIn

BOTH = pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])


def rows(name="out.jsonl"):
    text = Path(name).read_bytes().decode("utf-8-sig")
    if str(name).endswith(".csv"):
        return list(csv.DictReader(io.StringIO(text, newline="")))
    return [json.loads(line) for line in text.split("\n")[:-1]]


def outline(body):
    """Each message as its role's initial and its parts, with a picture as []."""
    return " | ".join(
        f"{message['role'][0]}:"
        + (content if isinstance(content := message["content"], str) else "".join(p.get("text", "[]") for p in content))
        for message in body["messages"]
    )


@pytest.fixture
def batch_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/pics").mkdir(parents=True)
    for seed, name in enumerate("ab"):
        clips.photo(Path(f"data/pics/{name}.png"), seed)
    with StandIn(key="none", context=100_000) as server:
        server.answer = outline

        def batch(listed, *words, output="out.jsonl", status=0):
            if not isinstance(listed, str):
                Path("data/list.jsonl").write_text("".join(json.dumps(item) + "\n" for item in listed))
            server.streams.clear()
            source = listed if isinstance(listed, str) else "data/list.jsonl"
            flags = ["--backend", server.url, "--backend-key", "none", "--output", output]
            server.result = program.run("batch", source, *flags, *words, here=True)
            assert server.result.returncode == status, server.result.stderr
            return rows(output) if status < 2 and Path(output).suffix in (".jsonl", ".csv") else server.result.stderr

        server.batch = batch
        yield server
