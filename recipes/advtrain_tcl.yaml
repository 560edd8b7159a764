# accelerate launch recipes/advtrain_tcl.yaml data.train.path=TRAIN.json data.test.path=TEST.json
#
# Hardens TCL on your own captions. Get its weights from https://github.com/uta-smile/TCL and set model=tcl:FILE.
# Use a GPU. These weights have never been run with vlarmor, so the training settings are untuned.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/advtrain_tcl
model: tcl:checkpoint_flickr_finetune.pth
data:
  train: {path: train.json}
  test: {path: test.json}
attack:
  name: sam-aet+cfsa
  eps: 2/255
generate:
  surrogates: [{attack: sam-aet-fast}]  # Training refreshes the examples, so a fast attack is sufficient.
train:
  epochs: 2
  batch_size: 16
  lr: 1e-5
  gradient_checkpointing: true
evaluate:
  surrogates: [albef-flickr30k]
# """
