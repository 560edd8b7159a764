# accelerate launch recipes/advtrain_clip_cnn.yaml data.train.path=TRAIN.json data.test.path=TEST.json
#
# Hardens OpenAI's CLIP RN101 on your own captions. BatchNorm statistics stay frozen.
# Use a GPU. These weights have never been run with vlarmor, so the training settings are untuned.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/advtrain_clip_cnn
model: clip-rn101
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
  batch_size: 32
evaluate:
  surrogates: [clip-vit-b16]
# """
