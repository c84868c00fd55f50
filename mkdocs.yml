site_name: Flash Ladder
site_description: Attention kernels one idea at a time, and a reference to check them against
docs_dir: walkthroughs
use_directory_urls: false # so that the built site also opens straight from disk

nav:
  - The course:
      - Start here: index.md
      - first_week.md
      - The math:
          - 01_attention.ipynb
          - 02_online_softmax.ipynb
          - 03_backward.ipynb
          - 04_rounding.ipynb
      - CuTe:
          - 05_layouts.ipynb
          - explorer.md
          - 06_compile_time.ipynb
      - Write your own:
          - 06a_launch.ipynb
          - 06b_partitions.ipynb
          - 06c_copies.ipynb
          - 06d_reductions.ipynb
          - 06e_tensor_cores.ipynb
          - 06f_cp_async.ipynb
          - 06g_attention.ipynb
      - Ampere:
          - 07_sm80_first_kernel.ipynb
          - 08_sm80_memory.ipynb
          - 08a_score_gradient.ipynb
          - 09_sm80_backward.ipynb
      - Hopper:
          - 09a_tma.ipynb
          - 10_sm90_asynchrony.ipynb
          - 11_sm90_overlap.ipynb
          - 12_sm90_backward.ipynb
      - Blackwell:
          - 12a_tcgen05.ipynb
          - 13_sm100_forward.ipynb
          - 14_sm100_backward.ipynb
      - Serving, and eight bits:
          - 15_decoding.ipynb
          - 16_fp8.ipynb
          - 17_sm90_fp8.ipynb
      - 18_profiling.ipynb
      - 19_wide_heads.ipynb
      - Blackwell, in pairs:
          - 20_sm100_pair_forward.ipynb
          - 21_sm100_pair_backward.ipynb
      - exercises/index.md
  - The manual:
      - manual/install.md
      - The ladder: ladder.md
      - The kernels:
          - manual/api.md
          - manual/mods.md
          - manual/compat.md
          - manual/transformers.md
          - manual/blackwell.md
          - manual/serving.md
          - manual/wide.md
          - manual/ring.md
          - manual/commands.md
          - manual/benchmarks.md
      - The oracle:
          - manual/reference.md
          - manual/conformance.md
          - manual/tolerances.md
          - manual/fp8.md
          - manual/conventions.md
          - results/conformance.md
      - Writing kernels:
          - manual/kernels.md
          - manual/debugging.md
          - manual/proofs.md
      - manual/python.md
      - manual/glossary.md

not_in_nav: /source/
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # no request to a font service
  icon:
    logo: material/ladder
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: black
      accent: blue
      toggle: { icon: material/weather-night, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black
      accent: blue
      toggle: { icon: material/weather-sunny, name: Switch to the light theme }
  features: # not search.highlight: on a page opened from disk it fails, and stops the other scripts
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs

extra_css:
  - assets/course.css
  - assets/explorer.css

extra_javascript:
  - assets/stepper.js

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      no_prompt: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [reference, kernels]
          options:
            heading_level: 3
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            line_length: 100
            show_source: false
            members_order: source
            filters: ["!^_"]

hooks:
  - walkthroughs/hooks/pages.py
  - walkthroughs/hooks/notebooks.py
