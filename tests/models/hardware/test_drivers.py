"""Cards that torch cannot use, MIG instances and WSL2, against stand-ins for NVML and nvidia-smi."""

import json
import os
import platform
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from models.errors import UserError
from models.hardware import builds, driver, gpus, survey
from models.hardware.cards import Card
from models.planning import make_plan
from models.settings import Settings
from tests.support.capabilities import A100, K80, P40, RTX_5090, T4, V100
from tests.support.program import refused, run

CU126 = "install --force-reinstall torch==2.14.1 torchvision==0.29.1 --index-url https://download.pytorch.org/whl/cu126"
CU130 = "install --force-reinstall torch==2.14.1 torchvision==0.29.1`"
NVML = """
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return len({cards})
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetCudaComputeCapability(handle): return {cards}[handle]
def nvmlSystemGetDriverVersion(): return {version!r}
def nvmlSystemGetCudaDriverVersion(): return 12010
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives NVML a driver and cards, of which torch sees none."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpus, "installed", list)
    monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(version, cards, cuda="13.0"):
        exec(NVML.format(version=version, cards=cards), names := {})
        monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**names))
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return install


def refusal(named=None):
    with pytest.raises(UserError) as caught:
        survey.open_cards(named)
    return str(caught.value)


@pytest.mark.parametrize(
    ("version", "cards", "cuda", "said", "unsaid"),
    [
        ("530.30.02", [A100], "13.0", ["530.30.02 (CUDA 12.1)", "CUDA 13.0", "needs driver 580", CU126], "Update"),
        ("470.82", [A100], "13.0", ["Update the driver to 580"], "Install"),
        ("470.82", [V100], "13.0", ["Update the driver to 525", CU126], "cu130"),
        ("570.10", [RTX_5090], "13.0", ["Update the driver to 580"], "cu126"),
        ("470.82", [K80], "13.0", ["No build"], "Install"),
        ("580.65", [A100], None, ["without CUDA", CU130], "cu126"),
        ("535.54", [A100], None, ["without CUDA", CU126], "Update"),
        ("580.65", [A100], "13.0", ["cannot open them", "nvidia-modprobe"], "Install"),
    ],
)
def test_cards_that_torch_does_not_see_are_refused_with_the_cure(machine, version, cards, cuda, said, unsaid):
    machine(version, cards, cuda)
    for message in (refusal(), refusal([0])):
        assert all(words in message for words in said) and unsaid not in message, message
    assert survey.open_cards([])[0].gpu == "cpu"
    with pytest.raises(UserError, match=version):
        survey.uuids()


@pytest.mark.parametrize(
    ("code", "has_card", "said"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, "sudo reboot"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, "Driver Not Loaded"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, None),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, None),
    ],
)
def test_a_broken_driver_is_refused_and_an_absent_one_is_not(machine, monkeypatch, code, has_card, said):
    def fail():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    (device := driver.PCI_DEVICES / "0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n" if has_card else "0x8086\n")
    (device / "class").write_text("0x030200\n")
    assert said in refusal() if said else survey.open_cards(None)[0].gpu == "cpu"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo '535.54.03, 7.0'; echo '535.54.03, 8.6'", driver.Driver("535.54.03", {0: V100, 1: (8, 6)})),
        ("case $1 in *cap) echo 'Not a valid field'; exit 2;; esac; echo 470.82", driver.Driver("470.82", {0: None})),
        ("echo 'Driver/library version mismatch'; exit 18", driver.Driver(fault="Driver/library version mismatch")),
        ("echo 'No devices were found'; exit 6", None),
    ],
)
def test_without_nvml_nvidia_smi_is_asked(machine, monkeypatch, tmp_path, script, expected):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert driver.find() == expected


@pytest.mark.parametrize(
    ("version", "cards", "cuda", "said"),
    [
        ("580.65", [A100, V100], "13.0", ["GPU 1 (Card) has compute capability 7.0", "580.65", CU126]),
        ("580.65", [RTX_5090], "12.6", ["GPU 0", CU130]),
        ("570.10", [RTX_5090], "12.6", ["Update the driver to 580", CU130]),
        ("580.65", [RTX_5090, P40, RTX_5090], "13.0", ["GPU 1", "give --gpus 0,2."]),
    ],
)
def test_a_card_whose_kernel_fails_is_refused_with_the_cure(machine, monkeypatch, version, cards, cuda, said):
    def ones(*_, device):
        if not builds.built_for(cuda).has_kernels(cards[device.index]):
            raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
        return torch.zeros(1)

    machine(version, cards, cuda)
    memory = {"memory_clock_rate": 0, "memory_bus_width": 0}
    properties = [SimpleNamespace(name="Card", major=major, minor=minor, **memory) for major, minor in cards]
    monkeypatch.setattr(survey, "count", lambda: len(cards))
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 1))
    message = refusal()
    assert all(words in message for words in said), message


def test_an_old_or_a_full_card_is_opened_if_nothing_else_is_wrong(rig):
    rig("2x16GiB", capability=V100).attach()
    assert [(card.gpu, card.free) for card in survey.open_cards(None)] == [(0, 16 << 30), (1, 16 << 30)]
    (cards := rig("16GiB")).leave_free(0, 0)
    cards.attach()
    assert survey.open_cards(None)[0].free == 0


def test_the_builds_have_the_cards_that_torch_says_they_have():
    for cuda in ("12.6", "13.0"):
        codes = torch.cuda.PYTORCH_RELEASES_CODE_CC[cuda]["x86_64"]
        for major, minor in (K80, (5, 2), P40, V100, T4, A100, (8, 9), (9, 0), (10, 0), RTX_5090):
            expected = any(torch.cuda._code_compatible_with_device(10 * major + minor, code) for code in codes)
            assert builds.built_for(cuda).has_kernels((major, minor)) == expected


@pytest.mark.slow
def test_every_command_names_an_old_driver_before_it_looks_for_the_model(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's cards")
    (tmp_path / "pynvml.py").write_text(NVML.format(version="530.30.02", cards=[A100]))
    env, model = {"PYTHONPATH": str(tmp_path)}, ["--model", tmp_path / "nowhere"]
    for command in (["ask", "Hi"], ["plan", "--gpus", "0"], ["serve", "--port", 0, "--data-dir", tmp_path / "data"]):
        assert CU126 in refused(*command, *model, env=env)
    result = run("doctor", "--json", env=env)
    report = json.loads(result.stdout)
    [found] = report["problems"]
    assert (result.returncode, report["versions"]["driver"]) == (1, "530.30.02")
    assert "needs driver 580" in found["problem"] and CU126 in found["remedy"]


def test_mig_instances_are_numbered_by_their_place_and_passed_on_by_their_ids(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-aaaa, MIG-GPU-bbbb/1/0")
    assert (gpus.select("all"), gpus.select("1"), gpus.select("cpu")) == ([0, 1], [1], [])
    masks = [gpus.environment_for(named)["CUDA_VISIBLE_DEVICES"] for named in ([0, 1], [1], [])]
    assert masks == ["MIG-aaaa,MIG-GPU-bbbb/1/0", "MIG-GPU-bbbb/1/0", ""]
    monkeypatch.setattr(gpus, "installed", lambda: [0])
    for seen, said in ((1, "only 1 of the 2"), (0, "does not know MIG-aaaa")):
        monkeypatch.setattr(survey, "count", lambda seen=seen: seen)
        assert said in refusal([0, 1])


def test_vllm_gets_the_mig_instance_that_was_opened(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bbbb")
    monkeypatch.setattr(survey, "count", lambda: 1)
    monkeypatch.setattr(survey, "_open_card", lambda index, named: Card(named[index], 20 << 30, 20 << 30))
    _, plan = make_plan(Settings(model="Qwen/Qwen2-VL-2B-Instruct", backend="vllm"), survey.open_cards([1]))
    assert plan.environment["CUDA_VISIBLE_DEVICES"] == "MIG-bbbb"


@pytest.mark.parametrize(
    ("system", "release", "variables", "is_on"),
    [
        ("linux", "6.8.0-45-generic", {}, True),
        ("linux", "5.15.153.1-microsoft-standard-WSL2", {}, False),
        ("linux", "6.6.0-custom", {"WSL_DISTRO_NAME": "Ubuntu"}, False),
        ("win32", "11", {}, False),
        ("linux", "6.8.0-45-generic", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"}, False),
        ("linux", "6.8.0-45-generic", {"PYTORCH_ALLOC_CONF": ""}, False),
    ],
)
def test_expandable_segments_are_on_only_where_they_work_and_the_user_has_not_chosen(
    monkeypatch, system, release, variables, is_on
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "release", lambda: release)
        patch.setattr(os, "environ", variables)
        patch.setattr(os.path, "exists", lambda _: False)
        found = gpus.allocator_environment()
    assert found == ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if is_on else {})


@pytest.mark.parametrize(
    ("cards", "variables", "file", "scale"),
    [
        ([0, 1], {}, "", "4x"),
        (None, {}, "", "4x"),
        ([1], {}, "", None),
        ([], {}, "", None),
        ([0, 1], {"CUDA_SCALE_LAUNCH_QUEUES": "2x"}, "", None),
        (None, {}, "/etc/nv_tegra_release", None),
        (None, {}, "/dev/nvmap", None),
    ],
)
def test_several_cards_get_deeper_launch_queues_unless_the_user_chose_or_it_is_a_jetson(
    monkeypatch, cards, variables, file, scale
):
    with monkeypatch.context() as patch:
        patch.setattr(platform, "release", lambda: "6.8.0-45-generic")
        patch.setattr(os, "environ", variables)
        patch.setattr(os.path, "exists", lambda path: path == file)
        found = gpus.worker_environment(cards)
    assert found.get("CUDA_SCALE_LAUNCH_QUEUES") == scale
