# Build the documentation with `mkdocs build --strict --site-dir build/site`. The site loads nothing from other hosts.
site_name: mtlcc-keras
site_description: Crop maps and parcel classifiers from raw Sentinel-2 time series, in Keras 3
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # A layer's docstring documents its `call` and inherited arguments. tests/layers checks them.
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            # Sources are parsed and not imported, so the build does not load TensorFlow.
            allow_inspection: false
            extensions: [docs/stub_exports.py]
            heading_level: 3
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            filters: ["!^_"]

nav:
  - Home: index.md
  - Tutorial notebook: tutorial.ipynb
  - Data:
      - scenes.md
      - labels.md
      - tables.md
      - archives.md
  - Training:
      - training.md
      - models.md
      - keras.md
      - tuning.md
      - seasons.md
  - Evaluation:
      - evaluation.md
      - explain.md
  - Deployment:
      - maps.md
      - serving.md
      - containers.md
  - Reference:
      - commands.md
      - api.md
      - formats.md
      - architecture.md
  - Results:
      - benchmarks.md
      - speed.md
      - originals.md
      - papers.md
