"""The data card of a shard folder."""

from ...runtime.markdown import escape_markdown, format_table
from .manifest import Manifest

CARD_FILE = "README.md"
_HEAD = """---
tags:
- vlarmor
- webdataset
configs:
- config_name: default
  data_files: "shard-*.tar"
---

# Adversarial image-caption pairs"""
_READING = """## Reading

From this folder, after `vlarmor verify .` if it was copied:

```python
import glob
import webdataset

for sample in webdataset.WebDataset(sorted(glob.glob("shard-*.tar")), shardshuffle=False).decode("pil"):
    image, caption = sample["png"], sample["txt"]
```

`datasets.load_dataset(".")` and `vlarmor.data.ShardSet(".")` read it too, and
`vlarmor harden --model MODEL --shards . --out FOLDER` trains on it.

`png` is the adversarial image, `txt` one adversarial caption, and `json` holds all captions in both forms. Keep the
images lossless and at their size: a crop or JPEG weakens the perturbation.
The images and captions stay under the terms of their source. `manifest.json` has every setting and checksum."""


def format_dataset_card(manifest: Manifest) -> str:
    threat, counts = manifest.threat_model, manifest.counts
    facts = {
        "Attack": manifest.attack["name"],
        "Budget": f"{threat.eps_255}/255 a pixel and {threat.words} word a caption",
        "Swaps judged true by a model": "yes, though it passes some false ones" if manifest.meaning_kept else "no",
        "Surrogate": f"{manifest.surrogate.name} ({manifest.surrogate.sha256[:12]})",
        "Source": f"{manifest.data.name} ({manifest.data.sha256[:12]}); {len(manifest.skipped)} skipped",
        "Byte-identical images merged": manifest.merged_image_count,
        "Images": f"{counts.images}, each {threat.canvas[0]} high and {threat.canvas[1]} wide",
        "Clean images": "in clean.png" if manifest.clean_images else "left out",
        "Captions": f"{counts.captions}, of which {counts.edited_captions} are changed",
        "Shards": len(manifest.shards),
    }
    made = f"Made with vlarmor, in its shard format {escape_markdown(manifest.format_version)}."
    return "\n\n".join([_HEAD, made, format_table(["", ""], facts.items()), _READING]) + "\n"
