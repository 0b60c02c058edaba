site_name: Cuecheck
strict: true
use_directory_urls: false # so that site/index.html opens from a disk too
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would come from another server
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify # as GitHub spells anchors
        kwds: { case: lower }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]

nav:
  - Home: index.md
  - Using it:
      - tutorial.md
      - audit.md
      - understand.md
      - fix.md
      - gate.md
  - Reference:
      - inputs.md
      - models.md
      - probes.md
      - remedies.md
      - running.md
      - scale.md
      - Settings: settings.md
      - api.md
      - formats.md
  - Research:
      - Scorecard: scorecard.md
      - research.md
      - frequency.md
      - shape.md
      - edge-deformation.md
      - simplicity.md
      - domains.md
      - making.md
  - Building on it:
      - plugins.md
      - architecture.md
      - CHANGELOG.md
