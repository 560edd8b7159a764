# accelerate launch recipes/towers_vit.yaml data.train.path=TRAIN.json data.test.path=TEST.json
#
# A ViT dual encoder: DINOv2-small and MiniLM.
# Both towers stay frozen. The result is a small model for measuring transfer, not one of the official models.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/towers_vit
data:
  train: {path: flickr8k/train.json}
  test: {path: flickr8k/test.json}
towers:
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
# """
