# accelerate launch recipes/paper_tau.yaml
#
# The paper's Table 4: the gate's threshold from 0.1 to 0.5.
# It needs your copy of Flickr30K and TCL's checkpoint for it (https://github.com/uta-smile/TCL). Use a GPU.
# docs/studies.md says how to run it on other models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/paper_tau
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
  axis: tau
  arms:
    tau 0.1: {cfsa: {tau: 0.1}}
    tau 0.2: {cfsa: {tau: 0.2}}
    tau 0.3: {cfsa: {tau: 0.3}}
    tau 0.4: {cfsa: {tau: 0.4}}
    tau 0.5: {cfsa: {tau: 0.5}}
# """
