# accelerate launch recipes/advtrain_siglip.yaml data.train.path=TRAIN.json data.test.path=TEST.json
#
# Hardens pretrained SigLIP on your own captions; docs/data.md lists the supported layouts.
# On a CPU it is slow. Add --dry-run to estimate the attacks' duration, or try a subset first:
#   data.train.limit=4 data.test.limit=4 attack.cfsa.calibration_size=4 attack.negatives.pool_size=160
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/advtrain_siglip
model: siglip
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
  batch_size: 8
evaluate:
  surrogates: [siglip2]
# """
