site_name: onward
nav:
  - index.md
  - guarantees.md
  - run.md
  - epochs.md
  - configs.md
  - checks.md
  - data.md
  - shards.md
  - logging.md
  - checkpoints.md
  - branches.md
  - mirror.md
  - devices.md
  - gpus.md
  - command.md
  - recipes.md
  - examples.md
  - moving.md
  - benchmarks.md
  - architecture.md
  - reference.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            heading_level: 3
