"""The options of the `images` section. The CLI reads them to print its help, so this module must not import NumPy."""

from dataclasses import dataclass
from typing import Literal

from codebooks.options import declare_option


@dataclass(frozen=True)
class ImageOptions:
    """The fields of `ImageSettings`."""

    backbone: str | tuple[str, ...] | None = declare_option(
        "Pretrained network: resnet50, pixels, ResNet-50 weights, or a timm, transformers or sentence model. It may be "
        "given once for images and once for text.",
        "--backbone NAME",
        fallback="resnet50",
        accepts="PathLike | Sequence[str]",
    )
    combine: bool = declare_option(
        "Train on a table's other columns and its n-grams too, and not on a backbone's features alone.", default=True
    )
    max_tokens: int | None = declare_option(
        "Number of tokens of each text that a sentence model reads.", "--max-tokens N", fallback="the model's limit"
    )
    size: int | None = declare_option(
        "Side of the square crop that the network reads.", "--size PIXELS", fallback="224"
    )
    resize: int | None = declare_option("Shorter side before the crop.", "--resize PIXELS", fallback="the size")
    taps: str | int | None = declare_option(
        "ResNet-50 units, from 0 to 15, whose outputs are the features.", "--taps UNITS", fallback="12,15"
    )
    pooling: Literal["centre", "mean"] | None = declare_option(
        "Spatial pooling of the taps: centre or mean.", fallback="centre; mean for the last layer alone"
    )
    flip: bool = declare_option("Train on each image and its horizontal flip.", "--flip", False)
    views: int = declare_option("Number of randomly cropped and flipped training views per image.", "--views N", 0)
    bits: int | None = declare_option(
        "Significant bits in 16-bit files.", "--bits N", fallback="detected from the images", commands=("extract",)
    )
    class_folders: bool = declare_option(
        "Read top-level directories as classes, even if they are named like splits.",
        "--class-folders",
        False,
        commands=("extract",),
    )
    nested_classes: bool = declare_option(
        "Take the whole path of an image's directory as its class, as in mammals/cat.",
        "--nested-classes",
        False,
    )
    gpu_decoding: bool = declare_option("Allow a GPU to decode JPEG files.", default=True)
