"""Selection of the device where torch cannot use the GPU."""

import pytest
import torch

from codebooks import InputError
from tasks.runtime import executor
from tasks.runtime.devices import resolve_device
from tests.mock_cuda import mock_cuda


@pytest.fixture
def compute_capability_7_5(monkeypatch):
    monkeypatch.setattr(executor, "has_gpu_driver", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    executor._warn_once.cache_clear()
    with mock_cuda(bfloat16=False):
        yield


@pytest.mark.parametrize(("architectures", "expected"), [(["sm_75", "sm_120"], "cuda"), (["sm_80", "sm_90a"], "cpu")])
def test_auto_selects_only_a_card_that_torch_supports(architectures, expected, compute_capability_7_5, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    assert resolve_device("auto").type == expected


def test_cuda_rejects_an_old_card(compute_capability_7_5, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80"])
    with pytest.raises(InputError, match=r"compute capability 7\.5.*requires 8\.0"):
        resolve_device("cuda")


def test_fallback_to_cpu_is_explained_once(compute_capability_7_5, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80"])
    assert [executor.Device().is_gpu() for _ in range(2)] == [False, False]
    assert caplog.text.count("compute capability 7.5") == 1
