# accelerate launch recipes/advtrain_albef.yaml
#
# The compact demo: the complete pipeline on a small model of ALBEF's architecture and synthetic scenes. It needs no
# GPU, data set or download; the three small models are trained on the first run and cached.
# For full scale, run advtrain_albef_flickr30k.yaml (the official weights) or advtrain_siglip.yaml (your own data).
if __name__ == "__main__": from vlarmor.workflow import launch; launch(__file__); r"""
output: runs/advtrain_albef
model: compact-albef
precision: fp32  # Models this small gain nothing from bf16.
data:
  train: {path: scenes, split: train, limit: 3000}
  test: {path: scenes, split: test}
attack:
  name: sam-aet+cfsa
  eps: 8/255
  masked_lm: compact-lm
  substitutes: 5
  meaning: {synonyms: scenes}
generate:
  surrogates:  # The paper's attack with synonyms on a few images, and a faster one with typos on many.
    - {limit: 128}
    - {attack: sep-attack, text_edit: typo, ranking: random}
train:
  epochs: 4
  batch_size: 32
  lr: 2e-3  # A model this small is effectively retrained, so the anchor weight is low.
  anchor: 0.3
  text_lr_scale: 1
  refresh_steps: 2
  denoise: 6
  image_bank: 0
  typos: 0
  sharpness: 4
  captions_per_image: 3
  adversarial_captions: 0.9
  refresh_captions: 0.05
  weights: [1, 15]
  validations: 1
evaluate:
  surrogates: [compact-cnn]
  transfer: [sam-aet-strong]
  depth: 1
# """
