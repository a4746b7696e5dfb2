"""Writers of Parquet files and WebDataset shards that contain images."""

import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from tests.samples import create_striped_image

CLASS_NAMES = ["down", "across"]  # Deliberately unsorted.


def generate_samples(count, first=0):
    """Yield (name, class index, PNG bytes) for the images of `write_images`, in the same order."""
    for kind, class_name in enumerate(("across", "down")):
        for seed in range(first, first + count):
            buffer = io.BytesIO()
            create_striped_image(kind, seed).save(buffer, "PNG")
            yield f"{class_name}{seed}", CLASS_NAMES.index(class_name), buffer.getvalue()


def write_parquet(path, samples, class_names=CLASS_NAMES, label_column="label"):
    """Write `samples` in the layout of Hugging Face's `datasets` library."""
    names, labels, payloads = zip(*samples, strict=True)
    images = [{"bytes": payload, "path": f"{name}.png"} for name, payload in zip(names, payloads, strict=True)]
    features = {"image": {"_type": "Image"}, label_column: {"names": class_names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"image": images, label_column: labels}, metadata=metadata), path, row_group_size=3)


def write_tar(path, samples, create_members=lambda class_index: {"cls": CLASS_NAMES[class_index]}):
    """Write `samples` as a WebDataset shard. `create_members` returns a sample's text members by extension."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as archive:
        for name, class_index, payload in samples:
            texts = {extension: text.encode() for extension, text in create_members(class_index).items()}
            for extension, content in {"png": payload, **texts}.items():
                member = tarfile.TarInfo(f"{name}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
