"""Loading of users' ResNet-50 checkpoints."""

import argparse
import os
from collections import Counter, defaultdict, deque
from http import HTTPStatus
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.utils import Bunch

from codebooks import InputError
from tasks.encoders.checkpoints import read_checkpoint_tensors, read_resnet50

PATH = Path("checkpoint.pt")


def save_checkpoint(is_zip):
    """Save views and parameters of several dtypes, and return them."""
    matrix = torch.arange(24.0).view(4, 6)
    tensors = {"view": matrix[1:, 2:].T, "half": torch.nn.Parameter(matrix.half()), "count": torch.tensor(7)}
    tensors |= {"empty": torch.ones(0), "annotated": torch.ones(2), "annotated_parameter": torch.nn.Parameter(matrix)}
    tensors["annotated"].is_frozen = tensors["annotated_parameter"].is_frozen = True
    torch.save(tensors, PATH, _use_new_zipfile_serialization=is_zip)
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("is_zip", [True, False])
def test_read_resnet50_loads_robustness_library_checkpoint(is_zip, weights):
    tensors = load_file(weights)
    state = {f"module.{prefix}model.{key}": tensors[key] for prefix in ("attacker.", "") for key in tensors}
    state["module.normalizer.new_mean"] = torch.tensor([0.5, 0.25, 0.125]).view(3, 1, 1)
    state["module.normalizer.new_std"] = torch.tensor([1, 0.5, 0.25]).view(3, 1, 1)
    checkpoint = {"model": state, "epoch": 90, "args": argparse.Namespace(eps=3), "nat_prec1": np.float64(62.8)}
    torch.save(checkpoint, PATH, _use_new_zipfile_serialization=is_zip)
    backbone, actual = read_resnet50(PATH)
    assert (backbone.mean, backbone.std) == ((0.5, 0.25, 0.125), (1, 0.5, 0.25))
    assert len(actual) == 265
    assert all(torch.equal(tensor, tensors[key]) for key, tensor in actual.items())


@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoint_preserves_views_and_dtypes(is_zip):
    expected = save_checkpoint(is_zip)
    torch.testing.assert_close(read_checkpoint_tensors(PATH), expected)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "metadata",
    [
        defaultdict(list, loss=[0.5]),
        deque([0.5, 0.25], maxlen=20),
        Counter("aab"),
        Bunch(rate=0.1),
        {HTTPStatus.OK: {1, frozenset([2])}},
        [b"bytes", range(3), Path("data"), np.arange(3), np.random.default_rng(0), torch.float16, torch.Size([1])],
    ],
    ids=lambda metadata: type(metadata).__name__,
)
def test_checkpoint_loads_beside_other_objects(metadata, protocol, is_zip):
    checkpoint = {"model": defaultdict(int, weight=torch.ones(2)), "metadata": metadata}
    torch.save(checkpoint, PATH, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(read_checkpoint_tensors(PATH), {"model.weight": torch.ones(2)})


@pytest.mark.parametrize("is_zip", [True, False])
def test_read_resnet50_rejects_truncated_checkpoint(is_zip):
    save_checkpoint(is_zip)
    content = PATH.read_bytes()
    for length in range(0, len(content), 7):
        PATH.write_bytes(content[:length])
        with pytest.raises(InputError, match="corrupt"):
            read_resnet50(PATH)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(("function", "argument"), [(os.system, "touch marker"), (exec, "open('marker', 'w')")])
def test_read_resnet50_executes_no_pickled_code(function, argument, is_zip):
    class MarkerWriter:
        def __reduce__(self):
            return function, (argument,)

    torch.save({"model": MarkerWriter()}, PATH, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError):
        read_resnet50(PATH)
    assert not Path("marker").exists()


def test_read_resnet50_rejects_text_file():
    PATH.write_text("version https://git-lfs")
    with pytest.raises(InputError, match="corrupt"):
        read_resnet50(PATH)


def test_read_resnet50_names_missing_tensors():
    torch.save({"layer4.2.conv3.weight": torch.zeros(1)}, PATH)
    with pytest.raises(InputError, match=r"not a ResNet-50.*conv1\.weight"):
        read_resnet50(PATH)
