"""The CPU's kernels beside plain PyTorch, and the engine on them beside stock transformers."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from models.checkpoints.formats import INT8_ROWS, Format
from models.engine.kernels.cpu import attention, compiler, norms, products
from models.engine.kernels.cpu.operands import Operand
from models.engine.loading.quantizers import import_bitsandbytes
from models.engine.packed import Matrix, PackedLinear
from tests.support import checkpoints, packing, stock
from tests.support.harness import running, user

QUESTION = user("Why is the sky blue?")
FORMATS = [
    INT8_ROWS,
    Format("int4", 128, 1, "float16", has_zeros=True),
    *(
        pytest.param(one, marks=pytest.mark.slow)
        for one in (
            Format("int8", 64, 1, "float16", has_zeros=True),
            Format("fp8", 128, 7),
            Format("fp8"),
            Format("int4"),
            Format("int4", 32, 1, "bfloat16", is_reordered=True),
        )
    ),
]


def random_matrix(format):
    """Its last group and its last tile are both short."""
    torch.manual_seed(0)
    matrix = Matrix.empty(format, 35, 288, torch.device("cpu"))
    matrix.values.random_(-126, 127).masked_fill_(matrix.values == -1, 1)  # which is NaN in FP8
    matrix.scales.uniform_(0.001, 0.002)
    if format.has_zeros:
        matrix.zeros.random_(-8, 8)
    if format.is_reordered:
        matrix.order.copy_(torch.randperm(288))
    return matrix


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_product_is_that_of_the_unpacked_matrix(format):
    matrix, bias = random_matrix(format), torch.randn(35)
    for rows in (0, 1, 2, 7, 32, 65):
        inputs = torch.randn(rows, 288)
        expected = nn.functional.linear(matrix.sort_inputs(inputs), matrix.unpack(torch.float32), bias)
        torch.testing.assert_close(products.linear(inputs, Operand.of(matrix), bias), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_4_bits_are_read_where_they_lie(nested):
    layer = import_bitsandbytes().nn.Linear4bit(576, 70, compress_statistics=nested, quant_type="nf4").to("cpu")
    if not (operand := Operand.of_layer(layer)):
        pytest.skip("this processor leaves them to bitsandbytes")
    weights = import_bitsandbytes().functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    torch.testing.assert_close(products.unpack(operand), weights)
    torch.testing.assert_close(products.multiply(inputs := torch.randn(3, 576), operand), inputs @ weights.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_depends_on_neither_the_cores_nor_the_other_rows(dtype, monkeypatch):
    inputs, weight = torch.randn(7, 288).to(dtype), torch.randn(35, 288).to(dtype)
    alone = torch.cat([products.multiply(row, Operand.of(Matrix.plain(weight))) for row in inputs.split(1)])
    torch.testing.assert_close(alone, (inputs.double() @ weight.double().T).to(dtype), atol=1e-4, rtol=0.01)
    for threads in (2, 5, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(products.multiply(inputs, Operand.of(Matrix.plain(weight))), alone)


@pytest.mark.parametrize(
    "family",
    ["qwen2", "qwen3.5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3-moe", "text-llama"))],
)
def test_fused_layers_give_stocks_tokens_on_any_number_of_cores(family, checkpoint, monkeypatch):
    questions = [QUESTION, user("Count the stars. " * 6)]
    with running(folder := checkpoint(family), gpus="cpu", draft="auto") as model:
        assert model.plan.kernels and model.runner.is_fused
        alone = [model.ask(one, tokens=6).ids for one in questions]
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
        together = [reply.ids for reply in model.ask_together(*questions, tokens=6)]
    assert alone == together == [stock.answer(folder, [one], [], 6)[1] for one in questions]


def test_only_matrices_of_bfloat16_numbers_are_narrowed(tmp_path):
    path = checkpoints.text_only(tmp_path, "qwen2", layers=1, width=64) / "model.safetensors"
    weights = {name: one.bfloat16().float() if "mlp" in name else one.clone() for name, one in load_file(path).items()}
    weights["model.layers.0.mlp.up_proj.weight"][-1, -1] = 0.1
    save_file(weights, path, {"format": "pt"})
    with running(tmp_path, gpus="cpu") as model:
        for question in (QUESTION, user("Count the stars. " * 20)):
            assert model.ask(question, tokens=4).ids == stock.answer(tmp_path, [question], [], 4)[1]
    narrow = {name for name, one in model.runner.model.named_parameters() if one.dtype == torch.bfloat16}
    assert {name.split(".")[-2] for name in narrow} == {"gate_proj", "down_proj"}


def test_a_quantized_checkpoint_stays_packed_and_is_planned_so(tmp_path):
    packed, plain = packing.packed(
        checkpoints.text_only(tmp_path / "random", "qwen2", layers=1, width=128), tmp_path, "gptq"
    )
    with running(packed, gpus="cpu") as model:
        assert model.ask(QUESTION, tokens=4).ids == stock.answer(plain, [QUESTION], [], 4)[1]
    matrices = [one.matrix for one in model.runner.model.modules() if isinstance(one, PackedLinear)]
    tensors = [*model.runner.model.parameters(), *(tensor for one in matrices for tensor in one.tensors.values())]
    assert len(matrices) == 7
    assert sum(one.nbytes for one in tensors) == pytest.approx(model.plan.shares[0].weights, rel=0.03)


@pytest.mark.parametrize(
    ("owner", "name", "spoil"),
    [
        (products, "unpack", lambda right: lambda matrix: right(matrix) * 1.01),
        (norms, "add_and_normalize", lambda right: lambda *given: right(*given[:4], 1.0, False)),
        (attention.CpuAttention, "attend", lambda right: lambda *given: right(*given[:3], 3.0)),
        (products, "compiled", lambda _: None),
    ],
)
def test_a_failed_trial_leaves_the_plain_path_with_a_note(owner, name, spoil, checkpoint, monkeypatch):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with running(folder := checkpoint("qwen2-2"), gpus="cpu") as model:
        assert model.ask(QUESTION, tokens=3).ids == stock.answer(folder, [QUESTION], [], 3)[1]
    assert not model.plan.kernels and any("without the CPU's kernels" in note for note in model.plan.notes)


def test_code_is_compiled_once_and_a_bad_cache_does_no_harm(tmp_path, monkeypatch):
    calls, compile = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: calls.append(1) or compile(*given))

    def start(folder):
        monkeypatch.setattr("platformdirs.user_cache_path", lambda _: folder)
        assert compiler.compiled.__wrapped__(lambda *_: None)
        return len(calls)

    assert [start(tmp_path), start(tmp_path)] == [1, 1]
    [saved] = (tmp_path / "kernels").iterdir()
    saved.write_bytes(saved.read_bytes()[:-9])
    assert [start(tmp_path), start(tmp_path), start(saved)] == [2, 2, 3]  # no folder can be made within a file


@pytest.mark.slow
def test_they_need_no_triton():
    code = "import sys; sys.modules['triton'] = None; import models.engine.kernels.cpu.install"
    subprocess.run([sys.executable, "-c", code], check=True)
