# Our choices beyond those of wald_camelyon17.yaml: a row's domain is the rarest identity that it mentions, and the
# rate follows a cosine.
extends: wald_camelyon17.yaml
data: civilcomments
model: transformers:distilbert/distilbert-base-uncased
image_size: null
method_args: {coral: {weight: 10}}
epochs: 5
fgr_start: 4
batch_size: 16
optimizer: adamw
lr: 1.0e-5
lr_decay: null
decay_all: false
clip_norm: 1
select: worst_group

reproduce:
  title: Wald et al. on CivilComments
  small: {model: "transformers:distilbert/distilbert-base-uncased", image_size: null, max_images: 1000, epochs: 2, fgr_start: 1}
  smoke: {image_size: null}
