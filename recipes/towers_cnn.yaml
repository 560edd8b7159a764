# accelerate launch recipes/towers_cnn.yaml data.train.path=TRAIN.json data.test.path=TEST.json
#
# A CNN dual encoder: ResNet-50 and MiniLM.
# Both towers stay frozen. The result is a small model for measuring transfer, not one of the official models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/towers_cnn
data:
  train: {path: flickr8k/train.json}
  test: {path: flickr8k/test.json}
towers:
  image: microsoft/resnet-50
  text: sentence-transformers/all-MiniLM-L6-v2
  dropout: 0.4
# """
