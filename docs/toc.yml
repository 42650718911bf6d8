# The site's navigation. Paths are from the repository's root.
root: README
subtrees:
  - caption: Tutorial
    entries:
      - file: docs/tutorial
  - caption: How-to
    entries:
      - file: docs/install
      - file: docs/jax-worlds
      - file: docs/python-environments
      - file: docs/environments
      - file: docs/unity
      - file: docs/networks
      - file: docs/self-play
      - file: docs/costs
      - file: docs/imitation
      - file: docs/runs
      - file: docs/evaluation
      - file: docs/accelerators
      - file: docs/extending
  - caption: Examples
    entries:
      - glob: examples/*/README
  - caption: Reference
    entries:
      - file: docs/config
      - file: docs/commands
      - file: docs/api
      - file: docs/metrics
      - file: docs/formats
  - caption: Explanation
    entries:
      - file: docs/lifecycles
      - file: docs/learning
      - file: docs/architecture
      - file: docs/results
      - file: docs/limits
  - caption: Project
    entries:
      - file: CHANGELOG
      - file: CONTRIBUTING
