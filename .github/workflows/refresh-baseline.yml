# Records a baseline on the GPU runner, and proposes it in a pull request that shows old against new.
#
# The repository must let Actions open pull requests. One that is opened so starts no checks until it is closed and
# reopened. Run this once for suites/gpu/rn50_full.yaml, which ships without a baseline.
name: Refresh a baseline

on:
  workflow_dispatch:
    inputs:
      suite:
        description: A suite file, or a folder of them
        default: suites/gpu/rn50_full.yaml
        required: true
      device:
        type: choice
        options: [cuda, cpu]
      allow_worse:
        description: Accept a reference that learns worse than the old band allows
        type: boolean

permissions:
  contents: read

jobs:
  record:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 360
    env:
      SUITE: ${{ inputs.suite }}
      DEVICE: ${{ inputs.device }}
      ALLOW_WORSE: ${{ inputs.allow_worse }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7  # the runner's own may be older than 3.11
        with:
          python-version: "3.12"
      - run: python3 -m venv .venv && .venv/bin/pip install -e .
      - name: Record
        run: |
          flags=(--yes --device "$DEVICE")
          if [ "$ALLOW_WORSE" = true ]; then flags+=(--allow-worse); fi
          .venv/bin/convcheck baseline refresh "${flags[@]}" -- "$SUITE"
          # As a patch, since a suite may keep its baseline anywhere.
          git add -- '*.json'
          git diff --cached > convcheck-out/refresh/baselines.patch
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: refresh
          path: convcheck-out/refresh

  # A job of its own, so that the token that can write never reaches the machine that trains.
  propose:
    needs: record
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    env:
      GH_TOKEN: ${{ github.token }}
      SUITE: ${{ inputs.suite }}
      BRANCH: baseline-${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: refresh
          path: convcheck-out/refresh
      - name: Open the pull request
        run: |
          cat convcheck-out/refresh/*/comparison.md > "$RUNNER_TEMP/body.md"
          echo "Plots: $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" >> "$RUNNER_TEMP/body.md"
          git switch -c "$BRANCH"
          git apply --index --include='*.json' convcheck-out/refresh/baselines.patch
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Refresh the baseline of $SUITE"
          git push origin "$BRANCH"
          gh pr create --base "$GITHUB_REF_NAME" --title "Refresh the baseline of $SUITE" --body-file "$RUNNER_TEMP/body.md"
