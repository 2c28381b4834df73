site_name: Lite
site_description: Run a plain PyTorch training loop on any device, precision and parallel strategy
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/generated_pages.py]
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight, toc.integrate]
extra_css: [wide.css]
extra_javascript: [plain_search.js]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # anchors as on GitHub

plugins:
  - search:
      pipeline: [trimmer]  # keeps stop words, since a message is found by its exact words
      separator: '[\s\-,.:;=()`"]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/griffe_extension.py]
            heading_level: 3
            filters: ["!^_"]
            members_order: source
            group_by_category: false
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - Overview: index.md
  - How to:
      - finetune.md
      - larger.md
      - faster.md
      - clusters.md
      - hangs.md
      - compile.md
  - Start:
      - quickstart.md
      - examples.md
      - migrating.md
  - The loop:
      - data.md
      - precision.md
      - collectives.md
      - reproducible.md
      - checkpoints.md
      - resuming.md
      - logging.md
      - check.md
      - plan.md
  - Strategies:
      - Choosing one: strategies.md
      - features.md
      - fsdp.md
      - mesh.md
      - pipeline.md
      - quantized.md
      - deepspeed.md
      - bmuf.md
      - rpc.md
      - grid.md
  - Reference:
      - api.md
      - cli.md
      - messages.md
      - speed.md
      - hardware.md
      - contributing.md
      - changelog.md
