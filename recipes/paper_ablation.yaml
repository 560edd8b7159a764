# accelerate launch recipes/paper_ablation.yaml
#
# The paper's Table 3: each module alone, both together, and a control that spends CFSA's compute on one more step.
# It needs your copy of Flickr30K and TCL's checkpoint for it (https://github.com/uta-smile/TCL). Use a GPU.
# docs/studies.md says how to run it on other models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/paper_ablation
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
  sources: [ALBEF]
  arms:
    SA-AET: {name: sa-aet}
    SAM-AET: {name: sam-aet}
    SA-AET+CFSA: {negatives: {mode: none}}
    SAM-AET+CFSA: {}
    SAM-AET with 11 steps: {name: sam-aet, steps: 11}
# """
