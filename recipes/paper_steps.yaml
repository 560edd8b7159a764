# accelerate launch recipes/paper_steps.yaml
#
# The paper's Fig. 8: ASR against the number of steps.
# It needs your copy of Flickr30K and TCL's checkpoint for it (https://github.com/uta-smile/TCL). Use a GPU.
# docs/studies.md says how to run it on other models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/paper_steps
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
  sources: [ALBEF]
  axis: steps
  arms:
    10 steps: {steps: 10}
    2 steps: {steps: 2}
    4 steps: {steps: 4}
    6 steps: {steps: 6}
    8 steps: {steps: 8}
    12 steps: {steps: 12}
# """
