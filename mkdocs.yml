site_name: thinkclock
strict: true

theme:
  name: readthedocs
  highlightjs: false  # it would load from a CDN; Pygments does this at build time

plugins:
  - search

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences  # for the `title` of a block
  - pymdownx.highlight:
      noclasses: true

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Contents: index.md
  - Manual:
      - start.md
      - deploy.md
      - serving.md
      - watch.md
      - measure.md
      - plan.md
      - python.md
      - research.md
  - Background:
      - glossary.md
      - troubleshooting.md
      - upgrading.md
      - figures.md
      - architecture.md
  - Reference:
      - reference/commands.md
      - reference/classes.md
      - reference/proxy.md
      - reference/providers.md
      - reference/inputs.md
      - reference/worlds.md
      - reference/output.md
      - reference/warnings.md
      - reference/formats.md
