"""Tiny random models with architectures other than OpenAI's, in open_clip's hub layout."""

import json
import string

import open_clip
import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors

WORDS = ["a", "photo", "picture", "of", "red", "dark", "green", "very", "pale", "blue", "yellow"]
SIGLIP_PREPROCESSING = {
    "mean": [0.5] * 3,
    "std": [0.5] * 3,
    "interpolation": "bicubic",
    "resize_mode": "squash",
}
VIT = {"image_size": 64, "layers": 3, "width": 48, "head_width": 16, "patch_size": 16}
TEXT = {"context_length": 40, "width": 32, "heads": 2, "layers": 2}
DECODER = {"context_length": 40, "width": 48, "heads": 2, "layers": 2}
LOCAL_TOKENIZER = {"hf_tokenizer_name": "in-the-directory", "vocab_size": 160}
MODERN = {"text_arch": "modern", "variable_text": True, "pool_type": "eos", "eos_id": 1}
NAFLEX = {
    "name": "naflexvit_base_patch16_gap",
    "timm_model_kwargs": {"embed_dim": 48, "depth": 2, "num_heads": 3},
}


def create_siglip_config(timm_name, **text):
    sizes = {"embed_dim": 48, "depth": 3, "num_heads": 3, "patch_size": 60, "mlp_ratio": 3.7362}
    return {
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": {
            "image_size": int(timm_name[-3:]),
            "timm_model_name": timm_name,
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": sizes,
        },
        "text_cfg": {
            **TEXT,
            **LOCAL_TOKENIZER,
            "context_length": 64,
            "layers": 3,
            "tokenizer_kwargs": {"clean": "canonicalize"},
            "no_causal_mask": True,
            "pool_type": "last",
            "norm_kwargs": {"eps": 1e-6},
            **text,
        },
    }


def create_timm_config(name, **options):
    return {"image_size": 64, "timm_model_name": name, "timm_proj": "linear", **options}


ARCHITECTURES = {
    "siglip": create_siglip_config("vit_base_patch16_siglip_224", proj_type="none", width=48),
    "siglip2": create_siglip_config(
        "vit_base_patch32_siglip_256", proj_bias=True, act_kwargs={"approximate": "tanh"}
    ),
    "convnext": {
        "vision_cfg": create_timm_config("test_convnext", timm_pool=""),
        "text_cfg": TEXT,
        "init_logit_bias": -3,
    },
    "eva": {
        "custom_text": True,
        "vision_cfg": create_timm_config(
            "eva02_tiny_patch14_224",
            image_size=56,
            timm_pool="token",
            timm_proj=None,
            timm_model_kwargs={"img_size": 56, "embed_dim": 48, "depth": 3},
        ),
        "text_cfg": TEXT,
    },
    "coca": {
        "custom_text": True,
        "vision_cfg": VIT | {"attentional_pool": True, "output_tokens": True},
        "text_cfg": DECODER | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": DECODER,
    },
    "mammut": {
        "vision_cfg": VIT | {"output_tokens": True},
        "multimodal_cfg": DECODER | {"pool_type": "avg_all", "proj_type": "none"},
    },
    "bert": {"vision_cfg": VIT, "text_cfg": {"hf_tokenizer_name": "in-the-directory"}},
    "naflex": {
        "custom_text": True,
        "vision_cfg": create_timm_config(**NAFLEX, timm_pool="map", timm_proj="none"),
        "text_cfg": TEXT | LOCAL_TOKENIZER | MODERN,
    },
    "no_maps": {  # This CoCa pools outside its tower, so one pass cannot give maps and features.
        "custom_text": True,
        "vision_cfg": create_timm_config(**NAFLEX, output_tokens=True, attentional_pool="parallel"),
        "text_cfg": DECODER | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": DECODER,
    },
}


def write_tokenizer(directory):
    """Write a tokenizer that, like SigLIP 2's, has separate tokens for a text's first word."""
    pieces = [*WORDS, *string.ascii_lowercase, "."]
    vocabulary = ["<pad>", "<eos>", "<unk>", "▁", *dict.fromkeys(pieces)]
    vocabulary += [f"▁{piece}" for piece in vocabulary[4:]]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in vocabulary], unk_id=2))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Replace(" ", "▁"), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


def write_bert(directory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 160}
    config = {"model_type": "bert", "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    return {"hf_model_name": str(directory)}


def write_backbone(directory, architecture_name):
    """Write a model of `ARCHITECTURES`, and return open_clip's model and preprocessing."""
    architecture = {"embed_dim": 48, "init_logit_scale": 4.0, **ARCHITECTURES[architecture_name]}
    if architecture_name == "bert":
        architecture["text_cfg"] = architecture["text_cfg"] | write_bert(directory / "bert")
    if "hf_tokenizer_name" in architecture.get("text_cfg", {}):
        write_tokenizer(directory)
    config = {
        "model_cfg": architecture,
        "preprocess_cfg": SIGLIP_PREPROCESSING if "siglip" in architecture_name else {},
    }
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    # The reference resizes as `manipt.zero_shot` does, without cropping.
    model, _, preprocess = open_clip.create_model_and_transforms(
        f"local-dir:{directory}", pretrained_text=False, image_resize_mode="squash"
    )
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if "embedding" not in name:  # Zeros, ones and small activations would hide errors.
            parameter += 0.1 * torch.randn_like(parameter)
    safetensors.torch.save_model(model, directory / "open_clip_model.safetensors")
    return model, preprocess
