# accelerate launch recipes/advtrain_albef_mscoco.yaml
#
# The paper's attack on the official ALBEF weights, which are downloaded, and your copy of MSCOCO. Use a GPU.
# Images, as coco/train2014 and coco/val2014: https://cocodataset.org/#download
# dataset_coco.json: https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip
# Karpathy's train split includes restval.
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/advtrain_albef_mscoco
model: albef-mscoco
data:
  train: {path: coco/dataset_coco.json, images: coco, split: train}
  test: {path: coco/dataset_coco.json, images: coco, split: test}
attack:
  name: sam-aet+cfsa
  eps: 2/255
  steps: 10
  cfsa: {tau: 0.3}  # The paper's value, tuned for ALBEF. For other models, omit it so that it is calibrated.
  meaning: {keep: false}  # As in the paper. If omitted, training captions keep their meaning.
train:
  epochs: 2
  batch_size: 16
  lr: 1e-5
evaluate:
  surrogates: [clip-vit-b16]
# """
