# accelerate launch recipes/paper_transfer_flickr30k.yaml
#
# The paper's table of source models by target models, on Flickr30K.
# It needs your copy of Flickr30K and TCL's checkpoint for it (https://github.com/uta-smile/TCL). Use a GPU.
# docs/studies.md says how to run it on other models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/paper_transfer_flickr30k
data:
  train: {path: flickr30k/dataset_flickr30k.json, images: flickr30k/flickr30k-images, split: train}
  test: {path: flickr30k/dataset_flickr30k.json, images: flickr30k/flickr30k-images, split: test}
attack:
  name: sam-aet+cfsa
  eps: 2/255
  steps: 10
  step_size: 0.5/255
  cfsa: {tau: 0.3}
  meaning: {keep: false}
study:
  shards: runs/paper_shards
  models:
    ALBEF: albef-flickr30k
    TCL: tcl:checkpoints/tcl_flickr30k.pth
    CLIP-ViT: clip-vit-b16
    CLIP-CNN: clip-rn101
  sources: [ALBEF, TCL, CLIP-ViT, CLIP-CNN]
  arms:
    DRA: {name: dra}  # The paper's baseline, which it calls SA-AET.
    PGD: {name: pgd}
    BERT-Attack: {name: bert-attack}
    Sep-Attack: {name: sep-attack}
    Co-Attack: {name: co-attack}
    SGA: {name: sga}
    SA-AET: {name: sa-aet}
    SAM-AET+CFSA: {}
# """
