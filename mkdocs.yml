site_name: keras_align
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/mkdocs_hooks.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # static analysis only: importing TensorFlow takes longer than the build
            docstring_options:
              returns_multiple_items: false
              # A layer's docstring describes the result of its call, and the options that it takes as `**kwargs`.
              warn_missing_types: false
              warn_unknown_params: false
            extensions: [docs/griffe_extension.py]
            filters: ["!^_"]
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - mkdocs-click
  - toc: {permalink: true}

nav:
  - Overview: index.md
  - Guides:
      - guides/build-a-model.md
      - guides/export.md
      - guides/tf-serving.md
      - guides/onnx-runtime.md
      - guides/mobile.md
      - guides/pretrained.md
      - guides/translator.md
      - guides/captioner.md
      - guides/accelerators.md
      - guides/alignment.md
      - guides/evaluate.md
      - guides/custom-layers.md
      - guides/tensorflow-addons.md
  - Reference:
      - reference/layers.md
      - reference/models.md
      - reference/formats.md
      - reference/command.md
      - Python API:
          - reference/api/layers.md
          - reference/api/models.md
          - reference/api/export.md
          - reference/api/training.md
          - reference/api/evaluation.md
  - support.md
  - performance.md
  - architecture.md
  - CHANGELOG.md
