"""The wheel, a git URL, a Space, and the manual."""

import os
import re
import shutil
import subprocess
import sys

import openai
import pytest
from gradio import media, networking
from playwright.sync_api import expect

from cli import reference, serve
from models import __version__
from models.results import Shown
from models.settings import Serving
from tests.support import stock
from tests.support.harness import user
from tests.support.program import ROOT, SMOLVLM, Server, asking, free_port, part
from tests.support.stand_in import StandIn


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference.page(), "run `make docs`"


def anchors(page):
    """Lists the fragments that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_the_pages_that_the_source_names_exist():
    for folder in ("cli", "models", "shardchat", "webapp"):
        for source in (ROOT / folder).rglob("*.py"):
            for name in re.findall(r"docs/\w+\.md", source.read_text()):
                assert (ROOT / name).exists(), (source, name)


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def commit_to_git(folder):
    """The working tree as a repository of its own, so that what is tested is what is here."""
    git = ["git", "--git-dir", folder / "repository", "-c", "user.name=test", "-c", "user.email=test@example.test"]
    call("git", "init", "--bare", folder / "repository")
    call(*git, "--work-tree", ROOT, "add", "--all")
    call(*git, "--work-tree", ROOT, "commit", "--message", "Everything")
    return f"git+{(folder / 'repository').as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, pytest.param(commit_to_git, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_installed_it_runs_the_readmes_example_beside_a_users_own_packages(source, checkpoint, files, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    call(*pip, "--target", site, source(tmp_path))
    assert {path.name for path in site.iterdir()} == {"bin", "shardchat", f"shardchat-{__version__}.dist-info"}
    assert all(
        (site / "shardchat" / name).exists()
        for name in ("py.typed", "webapp/http/locale/zh.po", "webapp/page/static/main.js")
    )

    (work / "models").mkdir(parents=True)
    for name in ("models/__init__.py", "cli.py", "app.py"):
        (work / name).write_text("OWN = True")
    shutil.copy(files["clip"], work / "clip.mp4")
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    check = (
        f"import app, cli\nassert models.OWN and app.OWN and cli.OWN and shardchat.__file__.startswith({str(site)!r})"
    )
    (work / "example.py").write_text(f"import models\n{example}{check}")
    tiny = {"SHARDCHAT_MODEL": str(checkpoint("qwen2")), "SHARDCHAT_GPUS": "cpu", "SHARDCHAT_MAX_NEW_TOKENS": "4"}
    tiny["SHARDCHAT_DTYPE"] = "float32"  # as the reference is
    there = {"cwd": work, "env": os.environ | tiny | {"PYTHONPATH": f"{work}{os.pathsep}{site}"}}
    times = [round(5.9 * n / 11, 1) for n in range(12)]
    video = Shown(index=0, kind="video", width=112, height=84, timestamps=times, tokens=72)
    expected = stock.answer(checkpoint("qwen2"), [user(files["clip"], "What happens?")], [video], 4)[1]
    assert call(sys.executable, "example.py", **there).startswith(stock.text(checkpoint("qwen2"), expected) + "\n")
    with StandIn() as server:
        flags = ["--backend", server.url, "--backend-key", "secret", "--attach", "clip.mp4"]
        assert call(site / "bin/shardchat", "ask", "What?", *flags, **there) == "Two words\n"


@pytest.mark.slow
def test_a_space_serves_the_small_model_locked_and_stores_nothing(person, tmp_path):
    """Real weights, with the page's own examples."""
    front = dict(line.split(": ", 1) for line in (ROOT / "README.md").read_text().split("---\n")[1].splitlines())
    assert (front["sdk"], front["app_file"]) == ("gradio", "app.py") and front["python_version"]
    assert f"gradio=={front['sdk_version']}" in (ROOT / "requirements.txt").read_text()
    port = free_port()
    space = {"SPACE_ID": "someone/shardchat", "SYSTEM": "spaces", "CUDA_VISIBLE_DEVICES": ""}
    space |= {"GRADIO_SERVER_NAME": "0.0.0.0", "GRADIO_SERVER_PORT": str(port), "SHARDCHAT_MAX_NEW_TOKENS": "24"}
    with Server(tmp_path, env=space | {"SHARDCHAT_MAX_FRAMES": "2"}, port=None) as server:
        assert server.port == port and server.health()["model"] == SMOLVLM
        assert "Warning: anyone who can reach this server" in server.log
        me = person(server.url)
        expect(me.button("Apply")).to_be_disabled()
        me.button("What animal is this?").click()
        assert "cheetah" in me.answer(1).lower()
        me.button("New chat").click()
        me.button("Describe this video.").click()
        expect(me.page.locator(".strip button")).to_have_count(2)
        assert re.search("earth|globe|planet|world", me.answer(1).lower())
        expect(me.page.locator("#titles .title")).to_have_count(1)  # the open one, and not the one before
        me.page.get_by_role("tab", name="What if").click()
        expect(me.page.locator("#what-if")).to_contain_text("It fits")
        with pytest.raises(openai.APIStatusError, match="--max-attachments, 4"):
            server.chat(asking("?", *[part(media.get_image("cheetah1.jpg"))] * 5))
    assert not server.data.exists()


def test_share_prints_gradios_link_or_carries_on_without_one(monkeypatch, capsys):
    """With a stand-in for the tunnel, which would reach outside."""
    monkeypatch.setattr(networking, "setup_tunnel", lambda host, port, *_: f"http://{port}.example.test")
    serve._announce(Serving(share=True), 7861, False)
    said = capsys.readouterr()
    assert "Public link: https://7861.example.test" in said.out and "anyone who can reach" in said.err
    monkeypatch.setattr(networking, "setup_tunnel", lambda *_: 1 / 0)
    serve._announce(Serving(share=True, api_key="key"), 7861, True)
    said = capsys.readouterr()
    assert "http://127.0.0.1:7861" in said.out and said.err.startswith("Warning: there is no public link")
