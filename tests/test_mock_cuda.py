"""The mock GPU must enforce CUDA's rules, or the tests that use it would prove nothing."""

import pytest
import torch

from tests.mock_cuda import mock_cuda


@pytest.fixture
def gpu():
    with mock_cuda() as gpu:
        yield gpu


def test_mixing_devices_raises(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4, device="cuda") + torch.ones(4)


def test_calls_are_recorded_with_their_blocking_behavior(gpu):
    x = torch.ones(4).to("cuda", non_blocking=True)
    y = torch.ones(4).pin_memory().to("cuda", non_blocking=True)
    assert (x[:2] + y[2:]).tolist() == [2, 2]
    calls = [(call.kind, call.is_blocking) for call in gpu.calls]
    assert calls == [("upload", True), ("upload", False), ("kernel", False), ("sync", True)]


def test_uploaded_bytes_are_counted(gpu):
    torch.ones(4).to("cuda")
    assert gpu.uploaded_bytes == 16


def test_capture_does_not_modify_tensors(gpu):
    total = torch.zeros(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        total += 1
    assert total.tolist() == [0, 0]


def test_replay_reads_current_tensors_and_captured_scalars(gpu):
    total = torch.zeros(2, device="cuda")
    x = torch.ones(2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += x * 2
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert total.tolist() == [22, 22]


def test_synchronizing_during_capture_raises(gpu):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()


def test_autocast_gives_bfloat16_outputs_and_float32_gradients(gpu):
    layer = torch.nn.Linear(3, 2).to("cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(torch.ones(4, 3, device="cuda"))
    y.sum().backward()
    assert (y.dtype, layer.bias.grad.dtype, layer.bias.grad.tolist()) == (torch.bfloat16, torch.float32, [4, 4])
