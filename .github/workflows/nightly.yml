# Never on pull requests: a self-hosted runner would run a stranger's code.
#
# The history is kept in the Actions cache, which drops what has been unused for seven days. A runner takes one job at
# a time, so give each GPU machine one runner.
#
# Repository variables:
#   CONVCHECK_GPUS  the runner's GPUs: 1 (the default), 2, 4 or 8. Cases that need more are left out.
#   CONVCHECK_FULL  "true" adds suites/gpu, once the refresh workflow has recorded its baseline.
#   CONVCHECK_JAX   jax for the runner's CUDA. The default is the `cuda` extra's, jax[cuda13].
name: Nightly GPU

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly  # each night must restore what the last one saved

jobs:
  converge:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 360
    permissions:
      contents: read
      checks: write  # to publish the JUnit report
    env:
      GPUS: ${{ vars.CONVCHECK_GPUS || '1' }}
      FULL: ${{ vars.CONVCHECK_FULL }}
      JAX: ${{ vars.CONVCHECK_JAX || 'jax[cuda13]' }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7  # the runner's own may be older than 3.11
        with:
          python-version: "3.12"
      - name: Install the newest torch
        run: python3 -m venv .venv && .venv/bin/pip install -e '.[dev]' "$JAX"
      - run: .venv/bin/convcheck doctor
      - name: Restore the history
        id: restored
        uses: actions/cache/restore@v5
        with:
          path: convcheck-history
          key: convcheck-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: convcheck-history-
      - name: Run the suites, and write the job summary
        run: |
          suites=(suites suites/xla suites/incidents)
          if [ "$FULL" = true ]; then suites+=(suites/gpu); fi
          .venv/bin/convcheck run "${suites[@]}" --device cuda --strict --max-ranks "$GPUS" --history convcheck-history
      - name: Show the trend
        if: ${{ !cancelled() }}
        run: .venv/bin/convcheck history convcheck-history --out convcheck-out
      # A restore that fails looks like the first night's. Saving after it would replace the history with one record.
      - name: Look for a history that was not restored
        id: stored
        if: always() && !steps.restored.outputs.cache-matched-key
        uses: actions/cache/restore@v5
        with:
          path: convcheck-history
          key: convcheck-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: convcheck-history-
          lookup-only: true
      - name: Keep the history
        if: always() && !steps.stored.outputs.cache-matched-key  # a red night most of all
        uses: actions/cache/save@v5
        with:
          path: convcheck-history
          key: convcheck-history-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Run the GPU tests
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest -m gpu tests/gpu
      - name: Publish JUnit
        if: always()
        uses: mikepenz/action-junit-report@v6
        with:
          report_paths: convcheck-out/junit.xml
          check_name: Convergence
          require_tests: true
      - name: Keep reports, traces and logs
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: convcheck-out
          path: convcheck-out
          retention-days: 30
