"""The manual's recipes, run as they are written. A tiny model stands in a folder under the name of the large one."""

import json
import re
import shlex
import shutil

import pandas as pd
import pytest

from tests.support import clips, pdfs, program
from tests.support.adapters import train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
BASE = "Qwen/Qwen2.5-VL-7B-Instruct"


@pytest.fixture(autouse=True)
def working_folder(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("qwen2.5"), tmp_path / BASE)
    monkeypatch.chdir(tmp_path)
    for name, value in {"MODEL": BASE, "MAX_NEW_TOKENS": "6"}.items():
        monkeypatch.setenv(f"SHARDCHAT_{name}", value)


def block(title, language):
    recipe = (program.ROOT / "docs/batch.md").read_text().partition(f"### Recipe: {title}")[2]
    return re.search(f"```{language}\n(.*?)```", recipe, re.DOTALL)[1]


def run(line):
    result = program.run(*shlex.split(line)[1:])
    assert result.returncode == 0, result.stderr
    return " ".join(result.stderr.split())


def test_a_lora_is_compared_with_its_base(files, tmp_path, capsys):
    train(tmp_path / BASE, tmp_path / "runs/lora/checkpoint-500")
    items = [{"file": str(files[name]), "prompt": f"What is in this {name}?"} for name in ("photo", "other")]
    (listed := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, items)))
    run("shardchat batch test.jsonl --temperature 0 --output own.jsonl")
    own = pd.read_json("own.jsonl", lines=True, dtype=False).text
    listed.write_text("\n".join(json.dumps(item | {"expected": text}) for item, text in zip(items, own, strict=True)))
    base, lora = map(run, block("compare a LoRA", "sh").splitlines())
    assert "2 of 2" in base and "0 of 2" in lora
    exec(block("compare a LoRA", "python"), {})
    assert capsys.readouterr().out.count("What is in this") == 2


def test_a_folder_of_pdfs_becomes_markdown(tmp_path):
    (tmp_path / "papers/1998").mkdir(parents=True)
    pdfs.pdf(tmp_path / "papers/1998/lease.pdf", 3)
    run(block("turn a folder", "sh"))
    assert re.findall(r"<!-- page (\d) -->", (tmp_path / "text/1998/lease.md").read_text()) == ["1", "2", "3"]


def test_video_mme_is_run_from_its_table_and_its_videos(tmp_path):
    for folder in ("videomme", "videos/data"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("fFjv93ACGo8", "N1cdUjctpG8"):
        clips.clip(tmp_path / f"videos/data/{name}.mp4", 2)
    table = {"video_id": ["001", "002"], "duration": ["short", "long"], "videoID": ["fFjv93ACGo8", "N1cdUjctpG8"]}
    table |= {"question": "What is shown?", "options": [["A. Apples.", "B. Candles."]] * 2, "answer": "B"}
    pd.DataFrame(table).to_parquet("videomme/test-00000-of-00001.parquet")
    said = run(block("run Video-MME", "sh").replace("\\\n", ""))
    assert re.search(r"duration long: \S+ \(\d of 1\), 95% interval .* duration short: ", said)
    rows = pd.read_csv("video-mme.csv")
    assert rows.prompt.str.contains("B. Candles.").all() and rows.media.str.contains('"video"').all()
