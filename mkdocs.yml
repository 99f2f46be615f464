site_name: fgr-accel
strict: true
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [wide.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Guides:
      - guides/train.md
      - guides/calibrate.md
      - guides/traffic.md
      - guides/adapt.md
      - guides/decisions.md
      - guides/risks.md
      - guides/serve.md
      - guides/compare.md
      - guides/reproduce.md
  - Reference: [training.md, recipe.md, data.md, metrics.md, calibrators.md, files.md, api.md]
  - Results:
      - results-natural.md
      - results-views.md
      - results-traffic.md
      - results-adapt.md
      - results-risks.md
      - results-shift-aware.md
      - results-calibrators.md
      - results.md
      - results-papers.md
      - benchmarks.md
