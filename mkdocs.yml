site_name: fusedjax
site_description: Fused Triton kernels for training language models in JAX and Flax.

# Plain files and local fonts, so that the site opens from a folder.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Tour: index.md
  - Guides:
      - demo.md
      - examples.md
      - migrating.md
      - losses.md
      - policy.md
      - preference.md
      - distillation.md
      - layers.md
      - attention.md
      - packing.md
      - delta_rule.md
      - experts.md
      - flax.md
      - models.md
      - families.md
      - lora.md
      - optimizer.md
      - float8.md
      - sampling.md
      - checkpoints.md
      - adapter_files.md
      - qwen3_5.md
      - parallel.md
      - tunix.md
  - What to expect:
      - hardware.md
      - numerics.md
      - benchmarks.md
  - API reference:
      - api/fusedjax.md
      - api/objectives.md
      - api/parallel.md
      - api/nnx.md
      - api/linen.md
      - api/models.md
      - api/optim.md
      - api/tunix.md
  - Contributing:
      - internals.md
      - new_op.md
      - new_family.md

# `--strict` makes each warning an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/exports.py, docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
            filters: ["!^_", "!^tree_", "^__call__$"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
