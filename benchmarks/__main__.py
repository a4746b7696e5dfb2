"""Run one benchmark in a temporary working directory, and print its results as Markdown tables.

`python -m benchmarks NAME --help` describes a benchmark and its arguments.
"""

import argparse
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from benchmarks.harness import use_temporary_directory
from tasks.runtime.logs import logger

# Modules are imported on demand: the GPU benchmarks run on machines that lack most of the dependencies.
BENCHMARKS = {
    "accuracy": "accuracy:measure_accuracy",
    "lda": "accuracy:compare_with_lda",
    "many-classes": "accuracy:measure_many_classes",
    "extension": "accuracy:measure_extension",
    "trust": "accuracy:measure_trust",
    "audit": "accuracy:measure_audit",
    "commands": "commands:measure_commands",
    "photos": "commands:measure_photos",
    "sweeps": "commands:measure_sweeps",
    "decoders": "commands:measure_decoders",
    "overhead": "commands:measure_overhead",
    "growth": "commands:measure_growth",
    "readers": "inputs:measure_readers",
    "tables": "inputs:measure_tables",
    "parts": "inputs:measure_parts",
    "text": "inputs:measure_text",
    "sparse": "sparse:measure_sparse",
    "word-features": "sparse:write_word_features",
    "extreme": "sparse:measure_extreme",
    "catalogue": "catalogues:measure_catalogue",
    "text-growth": "catalogues:measure_text_growth",
    "heads": "heads:measure_heads",
    "gpu-heads": "heads:measure_gpu_heads",
    "gpu-constants": "heads:measure_gpu_constants",
    "extraction": "extraction:measure_extraction",
    "gpu-stages": "extraction:measure_gpu_stages",
    "gpu-decoders": "extraction:measure_gpu_decoders",
    "gpu-actors": "extraction:measure_gpu_actors",
    "gpu-train": "extraction:measure_gpu_training",
    "gpu-suite": "gpu_suite:run_gpu_suite",
    "batch-rows": "batch:measure_batch_rows",
    "batch-photos": "batch:measure_batch_photos",
    "scaling": "clusters:measure_scaling",
    "kills": "clusters:measure_kills",
    "many-columns": "clusters:measure_many_columns",
    "pool": "pool:measure_pool",
    "driver-cost": "driver:measure_driver_cost",
    "imagenet-shape": "driver:measure_imagenet_shape",
    "imagenet-estimate": "driver:estimate_imagenet",
    "hosts": "hosts:measure_host_faults",
    "slurm": "hosts:measure_slurm",
    "codes": "codes:measure_distances",
    "design": "codes:measure_design",
    "column-limit": "codes:prove_column_limit",
}


def load_benchmark(name: str) -> Callable[..., None]:
    """Import and return the function of the benchmark `name`."""
    return pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")


def _parse_absolute_path(text: str) -> Path:
    return Path(text).absolute()


def _describe_argument(parameter: inspect.Parameter) -> dict[str, Any]:
    """Return argparse's keywords for a parameter that is annotated as `T`, `T | None` or `Sequence[T]`."""
    if parameter.annotation is bool:
        return {"action": "store_true"}
    value_type = next(iter(get_args(parameter.annotation)), parameter.annotation)
    keywords = {"type": _parse_absolute_path if value_type is Path else value_type}
    if get_origin(parameter.annotation) is Sequence:
        keywords |= {"nargs": "+", "action": "extend"}
    return keywords


def create_parser(name: str) -> argparse.ArgumentParser:
    """Create a benchmark's parser. Parameters with a default become options, and the others positional arguments."""
    benchmark = load_benchmark(name)
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks {name}",
        description=inspect.getdoc(benchmark),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    for parameter in inspect.signature(benchmark).parameters.values():
        is_required = parameter.default is parameter.empty
        flag = parameter.name if is_required else f"--{parameter.name.replace('_', '-')}"
        parser.add_argument(flag, **_describe_argument(parameter))
    return parser


def main(arguments: Sequence[str]) -> None:
    """Run the benchmark that the first argument names, with the remaining arguments."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    name = parser.parse_args(arguments[:1]).name
    options = create_parser(name).parse_args(arguments[1:])
    logger.setLevel(logging.ERROR)
    with use_temporary_directory():
        load_benchmark(name)(**vars(options))


if __name__ == "__main__":
    main(sys.argv[1:])
