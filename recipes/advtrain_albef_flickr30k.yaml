# accelerate launch recipes/advtrain_albef_flickr30k.yaml
#
# The paper's attack on the official ALBEF weights, which are downloaded, and your copy of Flickr30K. Use a GPU.
# Images: https://shannon.cs.illinois.edu/DenotationGraph/
# dataset_flickr30k.json: https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip
# For TCL as a second source of transfer: 'evaluate.surrogates=[clip-vit-b16, tcl:FILE]'
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/advtrain_albef_flickr30k
model: albef-flickr30k
data:
  train: {path: flickr30k/dataset_flickr30k.json, images: flickr30k/flickr30k-images, split: train}
  test: {path: flickr30k/dataset_flickr30k.json, images: flickr30k/flickr30k-images, split: test}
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
