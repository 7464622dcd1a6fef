site_name: nnwrap
exclude_docs: "*.py"
markdown_extensions: [tables, fenced_code]
validation: {anchors: warn, omitted_files: warn}
hooks: [docs/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            docstring_style: null
            heading_level: 3
            group_by_category: false
            inherited_members: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - tutorial.md
      - examples.md
      - migrating.md
  - Models:
      - yaml.md
      - pretrained.md
      - recurrent.md
      - sizes.md
      - custom-layers.md
      - debugging.md
      - native.md
  - Data:
      - data.md
      - tables.md
      - scikit-learn.md
  - Training:
      - training.md
      - augmentation.md
      - metrics.md
      - optimizers.md
      - parameters.md
      - summaries.md
      - distributed.md
  - Files:
      - files.md
      - interchange.md
      - format.md
  - Graph:
      - graph.md
      - arrays.md
      - state.md
  - Reference:
      - layers.md
      - api.md
      - cli.md
  - About:
      - speed.md
      - architecture.md
