"""Export a whole model as one ONNX graph: its input, preprocessor, heads, decoder and calibration."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from codebooks import InputError, MatrixCodebook
from codebooks.decoding.decoder import TAG_LOGIT_RANGE, Decoder, TagDecoder
from codebooks.errors import format_items
from codebooks.graph_codes import TreeCodebook
from tasks.datasets.cells import MISSING_VALUE_TOKENS, parse_cells
from tasks.datasets.legacy_cells import get_cells_type
from tasks.datasets.schema import ColumnType
from tasks.encoders.backbone import PIXELS, Backbone
from tasks.heads.base import get_config_class
from tasks.heads.trees.forest import Forest, ForestPredictor
from tasks.model.model import Model
from tasks.preprocessing.onnx_graph import (
    MAX_FILE_BYTES,
    ML_DOMAIN,
    PRODUCER_NAME,
    SIZE_LIMIT_MESSAGE,
    OnnxGraph,
    OnnxValue,
    Shape,
)
from tasks.preprocessing.tables import TableEncoder

RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}
PILLOW_RESIZE_ATTRIBUTES: dict[str, Any] = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
OUTPUT_NAMES = ("probabilities", "label")
MAX_FLOAT32_OFFSET = 1000  # in z-scores. A column that is centered further from 0 needs a float64 input.
Outputs = dict[str, tuple[OnnxValue, Shape]]


def serialize_onnx_model(model: Model) -> bytes:
    """Return the content of an ONNX file with the outputs `probabilities` [rows, classes] and `label` [rows].

    A multi-label model also has `labels` [rows, classes], which is true for each predicted label.
    """
    _require_supported(model)
    graph = OnnxGraph()
    metadata = {"classes": json.dumps(model.classes), "columns": json.dumps(model.schema.names)}
    inlier_weights = None
    if model.preprocessor.table:
        x, inlier_weights = _add_table_input(graph, model, model.preprocessor.table)
    elif model.schema.backbone and model.schema.reads_text:
        x, tokenizer_metadata = _add_token_input(graph, model.schema.backbone)
        metadata |= tokenizer_metadata
    elif model.schema.backbone:
        x = _add_image_input(graph, model.schema.backbone)
    else:
        x = graph.add_input("features", np.float32, ["rows", model.schema.width])
    decoder = model.manifest.rule.build_decoder(model.codebook, margin_model=model.margin_model)
    margins = _add_heads(model, model.preprocessor.apply_in_place(x))
    outputs: Outputs = {}
    if isinstance(decoder, TagDecoder):
        probabilities, is_predicted, ranking_scores = _add_tag_decoder(margins, decoder, inlier_weights)
        outputs["labels"] = (is_predicted, ["rows", len(model.classes)])
    else:
        probabilities, ranking_scores = _add_decoder(margins, decoder, inlier_weights)
    class_indices = graph.add_node("ArgMax", ranking_scores, dtype=np.int64, axis=1, keepdims=0)
    label = graph.add_constant(model.classes, object).take(class_indices, 0)
    outputs = {"probabilities": (probabilities, ["rows", len(model.classes)]), "label": (label, ["rows"]), **outputs}
    return graph.serialize(outputs, metadata)


def is_exported_onnx_file(path: Path) -> bool:
    """Return whether the file's header names this package as its producer."""
    with path.open("rb") as file:
        return PRODUCER_NAME.encode() in file.read(32)


def _require_supported(model: Model) -> None:
    schema = model.schema
    if schema.embeddings:
        raise InputError(
            "ONNX export does not support a backbone together with other features. "
            "Train again with `images.combine=false`, or serve this model through MLflow"
        )
    types = (schema.types or {}).items()
    if names := [name for name, column_type in types if column_type.kind == "text" or column_type.has_words]:
        settings = " ".join(f"`data.types={name}=category`" for name in names)
        alternative = ", or with a sentence model and `images.combine=false`" if schema.is_text_only else ""
        raise InputError(
            f"ONNX export cannot parse the words in the columns {format_items(names)}. "
            f"Train again with {settings}{alternative}, or serve this model through MLflow"
        )
    is_one_vs_rest = schema.has_tags and isinstance(model.codebook, TreeCodebook) and model.codebook.depth == 1
    conditions = {
        f"{model.head} heads": get_config_class(model.head).input_format.is_sparse is not False,
        f"the code {model.codebook.method}": not (isinstance(model.codebook, MatrixCodebook) or is_one_vs_rest),
    }
    for description, is_unsupported in conditions.items():
        if is_unsupported:
            raise InputError(f"ONNX export does not support {description}. Serve this model through MLflow")
    # Tracing takes several times the memory of the weights before it finds that they are too large.
    weight_bytes = sum(array.nbytes for block in model.stored_heads.blocks for array in block.values())
    if schema.backbone and schema.is_encoded:
        weight_bytes += schema.backbone.fetch_weights_file().stat().st_size
    if weight_bytes > MAX_FILE_BYTES:
        raise InputError(SIZE_LIMIT_MESSAGE)


def _add_table_input(graph: OnnxGraph, model: Model, encoder: TableEncoder) -> tuple[OnnxValue, OnnxValue | None]:
    """Return the encoded rows and their inlier weights. A table with typed columns has one input for each column."""
    schema = model.schema
    if not schema.types:
        has_large_offset = np.abs(encoder.scaler.center * encoder.scaler.factor).max() > MAX_FLOAT32_OFFSET
        dtype = np.float64 if has_large_offset or len(encoder.differences.slopes) else np.float32
        return encoder.to_onnx(graph.add_input("features", dtype, ["rows", schema.width]).astype(np.float64), [])
    types = {name: schema.get_column_type(name) for name in schema.names or ()}
    if len(types) != schema.width:
        raise InputError("ONNX export does not support list columns together with categories or dates")
    output_names = (*OUTPUT_NAMES, "labels") if schema.has_tags else OUTPUT_NAMES
    inputs = {}
    for name, column_type in types.items():
        input_name = _choose_input_name(name, types, output_names)
        inputs[name] = graph.add_input(input_name, object if column_type.has_levels else float, ["rows"])
    numbers = [inputs[name].reshape(-1, 1) for kind in ("number", "date") for name in types if types[name].kind == kind]
    levels = model.manifest.read_levels()
    columns = zip((name for name in types if types[name].has_levels), encoder.categories, strict=True)
    categories = [
        (inputs[name], _compute_level_keys(model, types[name], levels[name]) if column.width else {})
        for name, column in columns
    ]
    return encoder.to_onnx(graph.concatenate(numbers) if numbers else None, categories)


def _choose_input_name(column_name: str, column_names: Collection[str], output_names: Collection[str]) -> str:
    """Return the column's name, with trailing underscores if an output has that name."""
    name = column_name
    while name in output_names or (name != column_name and name in column_names):
        name += "_"
    return name


def _compute_level_keys(model: Model, column_type: ColumnType, spellings: list[str]) -> dict[str, int]:
    """Return the key that `predict` computes for each spelling, for its variants, and for each missing value token."""
    variants = {*spellings, *map(str.strip, spellings), *MISSING_VALUE_TOKENS.to_pylist()}
    # Python formats the booleans and floats of a typed column differently from Arrow.
    variants |= {text.title() for text in variants & {"true", "false"}}
    variants |= {f"{text}.0" for text in variants if text.removeprefix("-").isdecimal()}
    texts = sorted(variants)
    cells = parse_cells([pa.array(texts)], len(texts), model.manifest.decimal_comma, [0], get_cells_type(model.schema))
    return dict(zip(texts, map(int, cells.compute_level_keys(0, column_type.exact_levels)), strict=True))


def _add_token_input(graph: OnnxGraph, backbone: Backbone) -> tuple[OnnxValue, dict[str, str]]:
    """Return the features of an input of padded token ids, and the metadata that turns texts into that input."""
    import torch

    from tasks.encoders.sentence_network import build_sentence_network

    network = build_sentence_network(backbone, torch.device("cpu"), torch.float32)
    metadata = {"tokenizer": network.serialize_tokenizer(), "prompt": network.prompt}
    inputs = [graph.add_input(name, np.int64, ["rows", "tokens"]) for name in ("input_ids", "attention_mask")]
    mask = np.tri(2, 5, 3, np.int64)  # Without padding in the example, a network may drop the mask.
    features = graph.trace_function(network.embed_padded, list(zip(inputs, (3 * mask, mask), strict=True)))
    return features.astype(np.float16).astype(np.float32), metadata


def _add_image_input(graph: OnnxGraph, backbone: Backbone) -> OnnxValue:
    """Return the features of an input of RGB images, as the image encoder computes them."""
    pixels = _resize_and_crop(graph.add_input("image", np.uint8, ["rows", "height", "width", 3]), backbone)
    if backbone.name == PIXELS:
        return pixels.reshape(-1, backbone.width)
    import torch
    from safetensors.torch import load_file

    from tasks.encoders.image_network import ImageNetwork
    from tasks.encoders.resnet import FloatResNet

    network = ImageNetwork(backbone, load_file(backbone.fetch_weights_file()), torch.device("cpu"), torch.float32)
    if isinstance(network.forward, FloatResNet):
        network.forward.disable_fusion()
    normalized = (pixels - 255 * np.array(backbone.mean)) / (255 * np.array(backbone.std))
    example = np.zeros((2, backbone.crop, backbone.crop, 3), np.float32)
    features = graph.trace_function(network.forward, [(normalized, example)])
    return features.astype(np.float16).astype(np.float32)  # The feature cache stores float16.


def _resize_and_crop(image: OnnxValue, backbone: Backbone) -> OnnxValue:
    if backbone.interpolation not in RESIZE_MODES:
        raise InputError(f"{backbone} uses {backbone.interpolation} interpolation, which ONNX does not support")
    graph = image.graph
    mode = RESIZE_MODES[backbone.interpolation]
    x = graph.add_node("Transpose", image.astype(np.float32), perm=[0, 3, 1, 2])
    size: Any = graph.add_node("Shape", image, dtype=np.int64, start=1, end=3)
    reference_side = size if backbone.squash else graph.add_node("ReduceMin", size)
    target_size: Any = backbone.resize * size / reference_side  # integer division
    # Pillow resizes the width first, and rounds to 8 bits after each axis.
    for step_size in (graph.concatenate([size.take([0], 0), target_size.take([1], 0)], 0), target_size):
        shape = graph.concatenate([graph.add_node("Shape", x, dtype=np.int64, end=2), step_size], 0)
        x = graph.add_node("Resize", x, None, None, shape, mode=mode, **PILLOW_RESIZE_ATTRIBUTES)
        x = np.floor(x + 0.5).clip(0, 255)
    starts = np.rint((target_size - backbone.crop).astype(np.float32) / 2).astype(np.int64)
    x = graph.add_node("Slice", x, starts, starts + backbone.crop, graph.add_constant([2, 3], np.int64))
    return graph.add_node("Transpose", x, perm=[0, 2, 3, 1])


def _add_heads(model: Model, x: OnnxValue) -> OnnxValue:
    """Return the margins [rows, columns] of preprocessed rows."""
    graph = x.graph
    if formula := get_config_class(model.head).trainer.formula:
        return graph.concatenate([formula(block, graph.add_constant)(x) for block in model.stored_heads.blocks])
    if isinstance(model.heads, ForestPredictor):
        return graph.concatenate([_add_forest(forest, x) for forest in model.heads.forests])
    example = np.zeros((2, model.preprocessor.width), np.float32)
    return graph.trace_function(model.heads.forward, [(x, example)])  # type: ignore[attr-defined]


def _add_forest(forest: Forest, x: OnnxValue) -> OnnxValue:
    nodes = np.arange(len(forest.values))
    trees = np.searchsorted(forest.roots, nodes, side="right") - 1
    roots = forest.roots[trees]  # ONNX numbers the nodes of each tree from its root.
    is_leaf = forest.children[:, 0] == nodes
    children = np.where(is_leaf[:, None], 0, forest.children - roots[:, None])
    column_count = len(forest.tree_counts)
    arrays = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes - roots,
        "nodes_featureids": forest.features,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": forest.values,
        "nodes_truenodeids": children[:, 0],
        "nodes_falsenodeids": children[:, 1],
        "target_treeids": trees[is_leaf],
        "target_nodeids": (nodes - roots)[is_leaf],
        "target_ids": np.repeat(np.arange(column_count), forest.tree_counts)[trees[is_leaf]],
        "target_weights": forest.values[is_leaf],
    }
    attributes = {name: array.tolist() for name, array in arrays.items()}
    return x.graph.add_node("TreeEnsembleRegressor", x, domain=ML_DOMAIN, n_targets=column_count, **attributes)


def _add_decoder(margins: Any, decoder: Decoder, inlier_weights: Any) -> tuple[OnnxValue, OnnxValue]:
    """Return the probabilities and the ranking scores [rows, classes]."""
    codebook = decoder.matrix_codebook
    assert codebook
    if decoder.margin_model:
        scores = decoder.margin_model.compute_scores(margins)
    else:
        signs = codebook.matrix.T
        zero_loss = decoder.loss(np.zeros(1, np.float32))
        scores = (zero_loss - decoder.loss(margins)) @ (signs > 0) + (zero_loss - decoder.loss(-margins)) @ (signs < 0)
    inverse_temperature, asinh_scale, prior_weight = [*decoder.calibration, 0, 0][:3]
    if asinh_scale:
        scores = np.arcsinh(asinh_scale * (scores - scores.sum(1, keepdims=True) / codebook.class_count)) / asinh_scale
    logits = inverse_temperature * scores
    if decoder.log_priors is not None:
        logits = logits + prior_weight * decoder.log_priors
    probabilities = logits.graph.add_node("Softmax", logits, axis=1)
    if inlier_weights:
        probabilities = inlier_weights * probabilities + (1 - inlier_weights) / codebook.class_count
    return probabilities, logits if decoder.ranking_offsets is None else logits + decoder.ranking_offsets


def _add_tag_decoder(margins: Any, decoder: TagDecoder, inlier_weights: Any) -> tuple[OnnxValue, OnnxValue, OnnxValue]:
    """Return the probabilities, the mask of the predicted labels, and the ranking scores, all [rows, classes]."""
    assert isinstance(decoder.codebook, TreeCodebook)
    graph = margins.graph
    costs: Any = decoder.loss(margins.take(decoder.codebook.paths, 1))
    clipped = costs.clip(0, 1e4)
    root_scores = -np.sqrt(clipped)
    best_root_scores = graph.add_node("ReduceMax", root_scores, graph.add_constant([1], np.int64))
    bias, root_weight, log_weight, _, count_weight, best_weight, _ = decoder.calibration  # Dense heads have no cosines.
    logits = root_weight * root_scores - log_weight * np.log(clipped + 0.01) + best_weight * best_root_scores
    logits = logits + (bias + count_weight * decoder.log_tag_counts)
    # Only the shortlisted labels, which have the lowest costs, have a probability.
    length = graph.add_constant([decoder.shortlist_length], np.int64)
    shortlist = graph.add_node("TopK", costs, length, dtype=np.int64, output_count=2, largest=0)
    is_listed = graph.add_node("ScatterElements", 0 * clipped, shortlist, 0 * shortlist.astype(np.float32) + 1, axis=1)
    probabilities = is_listed / (1 + np.exp(-logits.clip(*TAG_LOGIT_RANGE)))
    if inlier_weights:
        probabilities = inlier_weights * probabilities
    return probabilities, decoder.thresholds <= probabilities, logits + 1e4 * (is_listed - 1)
