"""Hugging Face models with a few random weights, which tests save to a directory."""

import string
from pathlib import Path

import torch

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL_TOKENS, *string.ascii_letters, *(f"##{letter}" for letter in string.ascii_letters), *"?:0123"]
LAYER_SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.3}


def write_sentence_model(
    directory="sentences", model_type="bert", pooling="mean", dense=False, lower_case=False, prompt=None
):
    """Save a model with a cased tokenizer, and return it. A `prompt` is the default, and is excluded from pooling."""
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    base_directory = f"{directory}-base"
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(VOCABULARY), num_hidden_layers=2, pad_token_id=0, **LAYER_SIZES
    )
    transformers.AutoModel.from_config(config).save_pretrained(base_directory)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(base_directory)
    layers = [
        modules.Transformer(base_directory, max_seq_length=48, do_lower_case=lower_case),
        modules.Pooling(16, pooling, include_prompt=not prompt),
        modules.Dense(16, 8) if dense else modules.Normalize(),
    ]
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    model = SentenceTransformer(modules=layers, device="cpu", use_kernels=False, **prompts)
    model.save(str(directory), create_model_card=False)
    return model


def write_vision_model(directory="vision", model_type="dinov2"):
    """Save a model for 32 x 32 pixels and its image processor, and return both."""
    import transformers

    torch.manual_seed(0)
    sizes = {"image_size": 32, "patch_size": 8, "num_hidden_layers": 5, **LAYER_SIZES}
    crop = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    match model_type:
        case "dinov2":
            model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
            processor = transformers.BitImageProcessor(**crop)
        case "vit":  # A classifier, whose checkpoint lacks the pooler of the base model.
            model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
            processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
        case "vit_mae":
            model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**sizes))
            processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
        case "clip":
            model = transformers.CLIPModel(transformers.CLIPConfig(text_config=LAYER_SIZES, vision_config=sizes))
            processor = transformers.CLIPImageProcessor(**crop)
        case "resnet":
            config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
            model = transformers.ResNetModel(config)
            processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875)
    model.save_pretrained(Path(directory))
    processor.save_pretrained(Path(directory))
    return model.eval(), processor
