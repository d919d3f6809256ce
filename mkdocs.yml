site_name: cflat_jax
site_description: C-Flat Turbo for JAX
strict: true
use_directory_urls: false  # So that the site also opens from a disk.
hooks: [scripts/manual.py]

theme:
  name: material
  font: false  # Readers' browsers would otherwise fetch fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.details
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/training-loop.md
      - tutorials/comparison.md
      - tutorials/photos.md
  - In your own loop:
      - how-to/choosing.md
      - how-to/loop.md
      - how-to/frameworks.md
      - how-to/diagnostics.md
      - how-to/troubleshooting.md
  - Experiments:
      - how-to/data.md
      - how-to/protocols.md
      - how-to/comparisons.md
      - how-to/reports.md
      - how-to/presets.md
      - how-to/extending.md
      - how-to/resuming.md
      - how-to/devices.md
  - Trained models:
      - how-to/models.md
      - how-to/learning-later.md
  - Reference:
      - reference/glossary.md
      - reference/optimizers.md
      - reference/algorithm.md
      - reference/commands.md
      - reference/options.md
      - reference/experiment.md
      - reference/methods.md
      - reference/backbones.md
      - reference/extend.md
      - reference/results.md
      - reference/files.md
  - Measurements:
      - measurements/study.md
      - measurements/published.md
      - measurements/methods.md
      - measurements/photos.md
      - measurements/speed.md
      - measurements/cards.md
  - The project:
      - changelog.md
      - contributing.md
