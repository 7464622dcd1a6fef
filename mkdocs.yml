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
  - index.md
  - tutorial.md
  - How to:
      - training.md
      - custom-layers.md
      - files.md
      - state.md
      - optimizers.md
      - seeing.md
      - interchange.md
      - distributed.md
      - examples.md
  - Reference:
      - yaml.md
      - layers.md
      - cli.md
      - graph.md
      - api.md
      - format.md
  - About:
      - migrating.md
      - speed.md
      - architecture.md
