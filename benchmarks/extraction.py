"""Benchmarks of feature extraction, from JPEG files to shards.

The GPU benchmarks use an untrained ResNet-50 and files of ImageNet's size. Without a GPU they time the CPU.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet50_Weights, resnet50

from benchmarks.generated import generate_imagenet_jpegs, generate_photo_crops, write_images
from benchmarks.hardware import format_utilization, get_device_name, synchronize_device
from benchmarks.harness import create_subdirectory, format_speedup, print_table, run_process, time_call, time_command
from tasks.encoders.backbone import BACKBONE_WEIGHTS_FILE, LAST_LAYER_TAPS, Backbone
from tasks.encoders.gpu_decoding import GpuPipeline
from tasks.encoders.image_network import load_image_network
from tasks.encoders.pretrained import ImageEncoder
from tasks.encoders.settings import ImageSettings
from tasks.runtime.devices import resolve_device, select_extraction_dtype
from tasks.runtime.executor import Device, Executor, InProcessExecutor
from tasks.sources.base import RowSource, SourceContext
from tasks.sources.opening import open_source

RESNET_FLOPS = 8.18e9  # Of ResNet-50's direct convolutions on one image.
MIN_IMAGE_COUNT = 16
STAGE_SECONDS = 1.5
# The value of `images.gpu_decoding` for each decoder that this machine has.
DECODERS = {"GPU": True, "CPU": False} if torch.cuda.is_available() else {"CPU": False}


def _load_eager_resnet(backbone: Backbone) -> torch.nn.Module:
    network = resnet50()
    network.load_state_dict(load_file(backbone.fetch_weights_file()))
    network.fc = torch.nn.Identity()
    return network.eval()


def export_resnet(path: str) -> None:
    """Export torchvision's ResNet-50, without its classifier, to ONNX."""
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(_load_eager_resnet(Backbone()), example, path, input_names=["image"], dynamo=False)


@torch.inference_mode()
def _extract_with_data_loader(directory: Path, backbone: Backbone) -> torch.Tensor:
    """Run the peer: a DataLoader on all cores, in float32 on a CPU and under autocast on a GPU."""
    device = resolve_device("auto")
    on_gpu = device.type == "cuda"
    network = _load_eager_resnet(backbone).to(device)
    images = ImageFolder(directory, ResNet50_Weights.IMAGENET1K_V1.transforms())
    loader = DataLoader(images, 128 if on_gpu else 32, num_workers=len(os.sched_getaffinity(0)), pin_memory=on_gpu)
    with torch.autocast("cuda", enabled=on_gpu):
        return torch.cat([network(batch.to(device)).float().cpu() for batch, _ in loader])


def _extract_features(directory: Path, backbone: Backbone, gpu_decoding: bool, executor: Executor) -> RowSource:
    """List, hash and encode the files, and write their shards to an empty cache."""
    images = ImageSettings(gpu_decoding=gpu_decoding)
    context = SourceContext(backbone=backbone, cache=create_subdirectory(), images=images)
    return open_source(directory, context=context).encode(executor)


def _format_min_cosine(source: RowSource, expected: torch.Tensor) -> str:
    actual = np.concatenate([batch.features for batch in source.iter_batches()], dtype=np.float64)
    return f"{torch.cosine_similarity(torch.tensor(actual), expected.double()).min():.5f}"


def _create_untrained_backbone() -> Backbone:
    save_file(resnet50().state_dict(), BACKBONE_WEIGHTS_FILE)
    return Backbone(source="untrained", directory=Path.cwd()).with_taps((12, 15), "centre")


def _scale_count(count: int, scale: float) -> int:
    return max(MIN_IMAGE_COUNT, round(scale * count))


def measure_extraction(scale: float = 1) -> None:
    """Time extraction against ImageFolder and a DataLoader. Each side's time includes loading the network."""
    backbone = Backbone()
    rows = []
    for image_count in (1, _scale_count(64, scale), _scale_count(640, scale)):
        directory = write_images(create_subdirectory(), generate_photo_crops(image_count))
        load_image_network.cache_clear()
        source, seconds = time_call(_extract_features, directory, backbone, True, InProcessExecutor())
        expected, peer_seconds = time_call(_extract_with_data_loader, directory, backbone)
        if image_count > 1:  # The single image warms both sides up.
            command_seconds = time_command("extract", directory, "--out=features", "--cache", create_subdirectory())
            dtype = select_extraction_dtype(resolve_device("auto"))
            utilization = format_utilization(RESNET_FLOPS * image_count / seconds, dtype)
            times = [command_seconds, seconds, peer_seconds, format_speedup(peer_seconds, seconds)]
            rows.append([image_count, *times, utilization, _format_min_cosine(source, expected)])
    time_titles = ["Command, s", "Python, s", "Peer, s", "Speed-up"]
    print_table([f"Images, on {get_device_name()}", *time_titles, "Utilization", "Lowest cosine"], rows)


def _measure_throughput(process_batch: Callable[[], object], batch_size: int) -> float:
    """Return the images per second, after one warm-up call."""
    process_batch()
    synchronize_device()
    start_time = time.perf_counter()
    image_count = 0
    while time.perf_counter() - start_time < STAGE_SECONDS:
        process_batch()
        image_count += batch_size
    synchronize_device()
    return image_count / (time.perf_counter() - start_time)


def measure_gpu_stages(scale: float = 1) -> None:
    """Measure the throughput of the JPEG decoder and of the network, alone and together, on files in memory."""
    backbone = _create_untrained_backbone()
    image_count = _scale_count(8192, scale)
    encoder = ImageEncoder(backbone)
    network = encoder.load_network(Device())
    contents = generate_imagenet_jpegs(min(image_count, network.batch_size))
    pixels = torch.from_numpy(np.stack([encoder.decode(content) for content in contents])).to(network.device)
    stages = {
        "Decoding and resizing, on one CPU core": lambda: [encoder.decode(content) for content in contents],
        "The network": lambda: network.start_forward(pixels),
    }
    if torch.cuda.is_available():
        pipeline = GpuPipeline(encoder, network, gpu_decoding=True)
        jpegs = [pipeline.prepare_input(content) for content in contents]
        stages |= {
            "Parsing headers, on one CPU core": lambda: [pipeline.prepare_input(content) for content in contents],
            "Decoding and resizing, on the GPU": lambda: pipeline.decode_jpegs(jpegs),
            "The same, concurrently with the network": lambda: pipeline.start_batch(jpegs),
        }

    def iter_rows() -> Iterator[list[Any]]:
        for title, process_batch in stages.items():
            yield [title, _measure_throughput(process_batch, len(contents))]
        repeated = contents * max(1, image_count // len(contents))
        _, seconds = time_call(encoder.encode, repeated, Device())
        yield ["All stages, from files in memory", len(repeated) / seconds]

    print_table([f"Stage, on {get_device_name()}", "Images a second"], iter_rows())


def measure_gpu_decoders(scale: float = 1) -> None:
    """Time one process with each JPEG decoder, against a DataLoader on all cores with autocast."""
    backbone = _create_untrained_backbone().with_taps(LAST_LAYER_TAPS, "mean")  # The peer's features.
    image_count = _scale_count(12_000, scale)
    warm_up = write_images("warm-up", generate_imagenet_jpegs(min(256, image_count // 2)))
    directory = write_images("images", generate_imagenet_jpegs(image_count))

    def iter_rows() -> Iterator[list[Any]]:
        _extract_with_data_loader(warm_up, backbone)
        expected, peer_seconds = time_call(_extract_with_data_loader, directory, backbone)
        yield ["DataLoader", image_count / peer_seconds]
        for decoder, gpu_decoding in DECODERS.items():
            _extract_features(warm_up, backbone, gpu_decoding, InProcessExecutor())
            source, seconds = time_call(_extract_features, directory, backbone, gpu_decoding, InProcessExecutor())
            speed = [image_count / seconds, format_speedup(peer_seconds, seconds)]
            yield [f"{decoder} decoder", *speed, dict(source.decoder_counts), _format_min_cosine(source, expected)]

    machine = f"{image_count:,} images, {get_device_name()}, {len(os.sched_getaffinity(0))} cores"
    print_table([machine, "Images a second", "Speed-up", "Decoded by", "Lowest cosine"], iter_rows())


def measure_gpu_actors(scale: float = 1) -> None:
    """Time several warm Ray actors on one GPU, with each JPEG decoder."""
    from orchestrator.config.sections import ComputeSettings
    from orchestrator.executors.factory import open_executor
    from orchestrator.executors.private_ray import start_private_ray

    backbone = _create_untrained_backbone()
    image_count = _scale_count(24_000, scale)
    warm_up = write_images("warm-up", generate_imagenet_jpegs(image_count // 4))
    directory = write_images("images", generate_imagenet_jpegs(image_count))

    def iter_rows() -> Iterator[list[Any]]:
        for actor_count in (2, 4, 8) if torch.cuda.is_available() else (2,):
            with open_executor(ComputeSettings(workers=actor_count, gpus_per_actor=1 / actor_count)) as executor:
                for decoder, gpu_decoding in DECODERS.items():
                    _extract_features(warm_up, backbone, gpu_decoding, executor)
                    _, seconds = time_call(_extract_features, directory, backbone, gpu_decoding, executor)
                    yield [actor_count, decoder, image_count / seconds]

    with start_private_ray(lambda: None):
        print_table([f"Actors on {get_device_name()}", "Decoder", "Images a second"], iter_rows())


def measure_gpu_training(scale: float = 1) -> None:
    """Time the whole `train` command on Ray. Each image takes 110 kB on disk."""
    image_count = _scale_count(50_000, scale)
    directory = write_images("images", generate_imagenet_jpegs(image_count))
    flags = ["--backbone", _create_untrained_backbone().fetch_weights_file(), "--out=run", "--workers=16"]
    flags.append(f"--set=tracking.enabled={find_spec('mlflow') is not None}")
    seconds = run_process(sys.executable, "-m", "manyheads", "train", directory, *flags).seconds
    metrics = json.loads(Path("run/metrics.json").read_bytes())
    row = [f"{image_count:,} images", seconds, *metrics["seconds"].values(), metrics["head"], metrics["mlflow_run_id"]]
    print_table([f"`train` on {get_device_name()}", "Seconds", *metrics["seconds"], "Head", "MLflow run"], [row])
