extends: pacs.yaml
model: transformers:facebook/dinov2-small
lr: 1.0e-5

reproduce:
  title: PACS, leaving one domain out, with a ViT
