"""Tiny seeded random models of every family, built offline. `FAMILIES[name](directory)` returns its spec."""

import json
import string
from dataclasses import replace

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from vlarmor.models import Encoded, Preprocess, RetrievalModel

CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
ENCODER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_seeded_model(build, seed=0):
    """Return the model `build()` in eval mode, with its parameters resampled from `seed`.

    Libraries initialize biases to zero, and some weights so small that all inputs get nearly the same embedding.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build()
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif parameter.numel() > 1:
                parameter.normal_(mean=0 if "bias" in name else 1, std=0.02)
    return model.eval()


def build_bert_tokenizer():
    """Return a BERT tokenizer with one token per character."""
    from transformers import BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]
    return BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})


def _build_siglip_tokenizer():
    """Like SigLIP 2's tokenizer, this preserves case, appends an EOS token and returns no attention mask."""
    from tokenizers import Tokenizer, models, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<eos>", "<unk>", " ", *CHARACTERS, *string.ascii_uppercase]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=["input_ids"], **special)


def build_tiny_albef(seed=0, **overrides):
    """Return a tiny ALBEF model initialized from `seed`, with the AlbefConfig `overrides`."""
    from vlarmor.models import Albef, AlbefConfig

    tokenizer = build_bert_tokenizer()
    vision = {"image_size": 48, "patch_size": 8, "vision_width": 48, "vision_layers": 2, "vision_heads": 2}
    text = {"text_width": 32, "text_layers": 4, "text_heads": 2, "fusion_layer": 2, "max_positions": 64}
    config = AlbefConfig(**vision, **text, vocab_size=len(tokenizer), max_tokens=64, embed_dim=16)
    return build_seeded_model(lambda: Albef(replace(config, **overrides), tokenizer), seed)


def write_albef(directory):
    """Write an ALBEF checkpoint to `directory` and return its spec."""
    directory.mkdir(parents=True, exist_ok=True)
    build_tiny_albef().export(directory)
    return f"albef:{directory / 'albef.pth'}"


def write_tcl(directory):
    """Write a TCL training checkpoint: weights, momentum copies and queues under `model`, plus optimizer state."""
    directory.mkdir(parents=True, exist_ok=True)
    build_tiny_albef(seed=1).export(directory)
    state = torch.load(directory / "albef.pth")["model"] | {
        "image_queue": torch.ones(16, 8),
        "queue_ptr": torch.zeros(1),
    }
    torch.save({"model": state, "optimizer": {"state": {}}, "epoch": 4}, directory / "tcl.pth")
    (directory / "albef.pth").unlink()
    return f"tcl:{directory / 'tcl.pth'}"


def _save_transformers(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return f"hf:{directory}"


def write_clip(directory):
    """Write a transformers CLIP model to `directory` and return its spec."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPTokenizer

    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{c}</w>" for c in alphabet), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    ids = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1, "vocab_size": len(tokens)}
    config = CLIPConfig(
        text_config=ENCODER_CONFIG | ids,
        vision_config=ENCODER_CONFIG | {"image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    processor = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return _save_transformers(directory, build_seeded_model(lambda: CLIPModel(config), 2), tokenizer, processor)


def _build_siglip_text_config(tokenizer):
    return ENCODER_CONFIG | {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}


@torch.no_grad()
def _adjust_siglip_weights(model):
    """transformers initializes the logit scale to zero, and untrained padding embeddings would dominate a caption."""
    model.logit_scale.fill_(2.3)
    model.text_model.embeddings.token_embedding.weight[0] = 0
    model.text_model.embeddings.position_embedding.weight[8:] = 0
    return model


def write_siglip(directory):
    """Write a transformers SigLIP model to `directory` and return its spec."""
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    tokenizer = _build_siglip_tokenizer()
    vision = ENCODER_CONFIG | {"image_size": 40, "patch_size": 8}
    config = SiglipConfig(text_config=_build_siglip_text_config(tokenizer), vision_config=vision)
    model = _adjust_siglip_weights(build_seeded_model(lambda: SiglipModel(config), 3))
    return _save_transformers(directory, model, tokenizer, SiglipImageProcessor(size={"height": 40, "width": 40}))


def write_siglip2(directory):
    """Write the NaFlex variant of SigLIP 2. The fixed-resolution variant has SigLIP's architecture."""
    from transformers import Siglip2Config, Siglip2ImageProcessor, Siglip2Model, Siglip2Tokenizer

    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *CHARACTERS]
    options = {"padding_side": "right", "model_input_names": ["input_ids"], "add_eos_token": True}
    tokenizer = Siglip2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, **options)
    vision = ENCODER_CONFIG | {"num_patches": 16, "patch_size": 8}
    config = Siglip2Config(text_config=_build_siglip_text_config(tokenizer), vision_config=vision)
    model = _adjust_siglip_weights(build_seeded_model(lambda: Siglip2Model(config), 4))
    return _save_transformers(directory, model, tokenizer, Siglip2ImageProcessor(patch_size=8, max_num_patches=25))


def write_blip(directory):
    """Write a BLIP model. As on the Hub, it has embeddings for [DEC] and [ENC], which its tokenizer lacks."""
    from transformers import BlipConfig, BlipForImageTextRetrieval, BlipImageProcessor

    tokenizer = build_bert_tokenizer()
    vocab_size = len(tokenizer)
    text = {"vocab_size": vocab_size + 2, "bos_token_id": vocab_size, "sep_token_id": 3, "max_position_embeddings": 64}
    vision = {"image_size": 48, "patch_size": 8}
    config = BlipConfig(
        text_config=ENCODER_CONFIG | text, vision_config=ENCODER_CONFIG | vision, image_text_hidden_size=16
    )
    processor = BlipImageProcessor(size={"height": 48, "width": 48})
    return _save_transformers(
        directory, build_seeded_model(lambda: BlipForImageTextRetrieval(config), 5), tokenizer, processor
    )


OPEN_CLIP_VIT = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
OPEN_CLIP_TEXT = {"context_length": 32, "width": 16, "heads": 2, "layers": 2}


def write_open_clip(directory, vision=OPEN_CLIP_VIT, text=OPEN_CLIP_TEXT, preprocess=None, seed=6, **config_overrides):
    """Write an OpenCLIP model with the `vision`, `text` and `preprocess` configs to `directory` and return its spec."""
    import open_clip
    from safetensors.torch import save_file

    directory.mkdir(parents=True, exist_ok=True)
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text, **config_overrides}
    (directory / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}})
    )
    model = build_seeded_model(lambda: open_clip.create_model(f"local-dir:{directory}", pretrained_text=False), seed)
    # Fit BatchNorm's statistics to low-frequency random images; otherwise a ResNet embeds all images alike.
    low_resolution = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    size = model.visual.image_size
    torch.optim.swa_utils.update_bn([nn.functional.interpolate(low_resolution, size, mode="bicubic")], model.visual)
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return f"open_clip:{directory}"


def write_open_clip_vit(directory):
    """Write an OpenCLIP ViT to `directory` and return its spec."""
    return write_open_clip(directory, quick_gelu=True)


def write_open_clip_resnet(directory):
    """Write an OpenCLIP ResNet to `directory` and return its spec."""
    vision = {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "patch_size": None}
    return write_open_clip(directory, vision, seed=7, quick_gelu=True)


class BagOfBytes(RetrievalModel):
    """A user-defined model: one convolution for images, and pooled byte embeddings for captions."""

    def __init__(self):
        super().__init__(Preprocess((32, 32)))
        self.patches = nn.Conv2d(3, 16, 8, stride=8)
        self.bytes = nn.Embedding(257, 16)

    def embed_images(self, pixels, layers):
        states = self.patches(pixels).tanh().flatten(2).transpose(1, 2)
        return Encoded(states.mean(1), layers=(states,) if layers else ())

    def embed_texts(self, captions, layers):
        token_ids = [torch.tensor([256, *caption.lower().encode()]) for caption in captions]
        ids = pad_sequence(token_ids, batch_first=True, padding_value=-1).to(self.device)
        states = self.bytes(ids.clamp(min=0)) * (ids >= 0)[..., None]
        return Encoded(states.sum(1), mask=ids >= 0, layers=(states,) if layers else ())


def build_bag_of_bytes():
    """Return a seeded BagOfBytes. This is the factory that `python:` specs name."""
    return build_seeded_model(BagOfBytes, 8)


def write_custom(directory):
    """Write a BagOfBytes model. The spec contains this file's path, so that a subprocess can also import it."""
    directory.mkdir(parents=True, exist_ok=True)
    build_bag_of_bytes().export(directory)
    return f"python:{__file__}:build_bag_of_bytes@{directory}"


FAMILIES = {
    "albef": write_albef,
    "tcl": write_tcl,
    "clip": write_clip,
    "siglip": write_siglip,
    "siglip2": write_siglip2,
    "blip": write_blip,
    "open_clip_vit": write_open_clip_vit,
    "open_clip_resnet": write_open_clip_resnet,
    "custom": write_custom,
}
