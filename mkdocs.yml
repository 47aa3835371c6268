site_name: pt_core_plugin
theme:
  name: material

nav:
  - Overview: index.md
  - Guide: [methods.md, configs.md, estimators.md, tasks.md, cleaning.md, diagnostics.md, selection.md, knockoffs.md, tables.md, columns.md, large-tables.md, tools.md, saving.md]
  - Benchmarks: [accuracy.md, speed.md, papers.md, data.md]
  - Development: [extending.md, design.md]
  - API reference: api.md

# With --strict, these warnings fail the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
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
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            preload_modules: [pytorch_tabular]  # The configs inherit dataclass fields from it.
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
