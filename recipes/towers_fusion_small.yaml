# accelerate launch recipes/towers_fusion_small.yaml data.train.path=TRAIN.json data.test.path=TEST.json
#
# A small fusion model of ALBEF's architecture: DINOv2-small, MiniLM and two cross-attention layers.
# Both towers stay frozen. The result is a small model for measuring transfer, not one of the official models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/towers_fusion_small
data:
  train: {path: flickr8k/train.json}
  test: {path: flickr8k/test.json}
towers:
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
  fusion_layers: 2
train:
  epochs: 15
  lr: 1e-3
  batch_size: 128
# """
