site_name: shardloader
site_dir: build/site
use_directory_urls: false  # So that build/site/index.html opens from the disk.
strict: true

theme:
  name: readthedocs  # Its fonts and scripts are copied into the site.
  highlightjs: false  # It would be fetched from another server.
  navigation_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/run.md
      - how-to/from-dataloader.md
      - how-to/from-monai.md
      - how-to/from-nnunet.md
      - how-to/augment.md
      - how-to/recipes.md
      - how-to/check-quality.md
      - how-to/changing-cohort.md
      - how-to/compress.md
      - how-to/bucket.md
      - how-to/slurm.md
      - how-to/trainers.md
      - how-to/waiting-gpu.md
      - troubleshooting.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/converting.md
      - reference/sources.md
      - reference/dicom.md
      - reference/structures.md
      - reference/layouts.md
      - reference/roles.md
      - reference/tables.md
      - reference/splits.md
      - reference/preprocessing.md
      - reference/updates.md
      - reference/converters.md
      - reference/cohorts.md
      - reference/loader.md
      - reference/patches.md
      - reference/augmentation.md
      - reference/storage.md
      - reference/devices.md
      - reference/distributed.md
      - reference/format.md
  - Background:
      - ring.md
      - benchmarks.md
      - architecture.md
