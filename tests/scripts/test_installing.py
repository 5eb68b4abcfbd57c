"""What `make run` does before pip's own work: finding a Python, and choosing torch's build."""

import os
import shutil
import subprocess
import sys

import pytest

from models.hardware import builds, driver
from scripts import install_torch
from tests.support.capabilities import A100, K80, P40, RTX_5090, V100
from tests.support.program import ROOT

NONE, CPU, CU126, CU130 = ("", None), ("2.14.1", None), ("2.14.1", "12.6"), ("2.14.1", "13.0")


@pytest.mark.parametrize(
    ("version", "cards", "present", "choice", "installs"),
    [
        (None, [], NONE, "auto", None),
        (None, [], CPU, "auto", None),
        (None, [], NONE, "cu130", None),
        (None, [], NONE, "cu126", "cu126"),
        ("580.65", [A100], NONE, "auto", None),
        ("580.65", [A100], CU126, "auto", None),
        ("580.65", [A100], CPU, "auto", "cu130"),
        ("530.30", [A100], NONE, "auto", "cu126"),
        ("530.30", [A100], CU130, "auto", "cu126"),
        ("530.30", [A100], CU126, "auto", None),
        ("530.30", [A100], ("2.13.0", "12.6"), "auto", "cu126"),
        ("580.65", [A100, V100], CU130, "auto", "cu126"),
        ("580.65", [K80, A100], NONE, "auto", None),
        ("580.65", [RTX_5090], CU126, "auto", "cu130"),
        ("570.10", [RTX_5090], NONE, "auto", None),
        ("470.82", [P40], NONE, "auto", "cu126"),
        ("580.65", [P40, RTX_5090, RTX_5090], CU126, "auto", None),
    ],
)
def test_torch_is_installed_apart_only_where_another_build_is_needed(
    monkeypatch, version, cards, present, choice, installs
):
    calls = []
    monkeypatch.setattr(driver, "find", lambda: version and driver.Driver(version, dict(enumerate(cards))))
    monkeypatch.setattr(builds, "installed_torch", lambda: present)
    monkeypatch.setattr(subprocess, "call", lambda command: calls.append(command[3:]) or 0)
    assert install_torch.main([choice]) == 0
    index = ["--index-url", "https://download.pytorch.org/whl/cu126"] * (installs == "cu126")
    torch = ["install", "--force-reinstall", "torch==2.14.1", "torchvision==0.29.1", *index]
    assert calls == ([torch, ["install", "-r", ROOT / "requirements.txt"]] if installs else [])


def test_the_installer_needs_no_package():
    said = subprocess.run([sys.executable, "-S", "-m", "scripts.install_torch", "-h"], cwd=ROOT, capture_output=True)
    assert said.returncode == 0 and b"cu126" in said.stdout


TOO_OLD = "exit 1"
NEW = 'test "$1" = -c || echo "$@" > made'


@pytest.mark.parametrize(
    ("programs", "made"),
    [
        ({"bin/python3": NEW}, "-m venv --clear .venv"),
        ({"bin/python3.12": NEW, ".venv/bin/python": TOO_OLD}, "-m venv --clear .venv"),
        ({".pyenv/versions/3.11.7/bin/python": NEW}, "-m venv --clear .venv"),
        ({"bin/uv": 'test "$2" = find && echo fetched/python', "fetched/python": NEW}, "-m venv --clear .venv"),
        ({"bin/python3": NEW, ".venv/bin/python": NEW}, "-m venv .venv"),
        ({"bin/python3": NEW, ".venv/bin/python": NEW, ".venv/bin/pip": ""}, ""),
        ({}, None),
    ],
    ids=["new", "another", "pyenv", "uv", "a venv without pip", "a sound venv", "none"],
)
def test_a_python_that_is_new_enough_is_found_or_asked_for_in_one_line(tmp_path, programs, made):
    for name, script in ({"bin/python3": TOO_OLD} | programs).items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    (tmp_path / "made").touch()
    command, env = [shutil.which("sh"), ROOT / "scripts/make_venv.sh"], {"PATH": "bin", "HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / "made").read_text().strip()) == (2 if made is None else 0, made or "")
    assert ["Python 3.11 or newer" in line for line in result.stderr.splitlines()] == [True] * (made is None)


def test_an_older_python_is_told_so_in_one_line():
    code = "import runpy, sys; sys.version_info = (3, 10, 12); runpy.run_path('app.py')"
    result = subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "Python 3.11 or newer" in line


def test_flash_attn_is_built_from_a_source_that_asks_for_cxx20(tmp_path):
    """With a stand-in for pip that downloads one line of flash-attn's setup.py, and shows what it would install."""
    (tmp_path / "flash").mkdir()
    (tmp_path / "flash/setup.py").write_text('flags = ["-O3", "-std=c++17"]\n')
    (tmp_path / "pip").write_text(
        'case "$*" in download*) tar -czf "$7/flash.tar.gz" flash;; *--no-deps*) cat "$5/setup.py";; esac'
    )
    command, env = builds.flash_attn_command("sh pip"), os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, 'flags = ["-O3", "-std=c++20"]\n'), result.stderr
