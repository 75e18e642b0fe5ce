# Save as .github/workflows/gbfleet.yml. It needs the secrets GBFLEET_LEDGER (a Postgres that the runners
# can reach) and ANTHROPIC_API_KEY, the variable GBFLEET_GIT_URL (where gbfleet's source is), and the
# setting that lets Actions create pull requests.
name: gbfleet
on:
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:

concurrency: gbfleet

permissions:
  contents: write
  pull-requests: write

jobs:
  wave:
    strategy:
      # One runner's end must not cancel the others before they have saved their work.
      fail-fast: false
      matrix:
        machine: [1, 2, 3, 4]
    runs-on: ubuntu-latest
    # Longer than --deadline, so that the wave saves and pushes its work first.
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v7
        with:
          # A wave resumes from what the others pushed.
          fetch-depth: 0
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - name: Install
        env:
          SOURCE: ${{ vars.GBFLEET_GIT_URL }}
        run: |
          cargo install --locked --git "$SOURCE" gbfleet
          npm install --global @anthropic-ai/claude-code
      - name: Run a wave
        env:
          GBFLEET_LEDGER: ${{ secrets.GBFLEET_LEDGER }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          GITHUB_TOKEN: ${{ github.token }}
          GIT_AUTHOR_NAME: gbfleet
          GIT_AUTHOR_EMAIL: gbfleet@users.noreply.github.com
        # Cancelling a run signals only the step's first process, and kills it ten seconds later.
        run: >-
          exec gbfleet until --wave team --round "$GITHUB_RUN_ID" --budget 20M --deadline 5h --max-workers 2
          >"$RUNNER_TEMP/report.json"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ matrix.machine }}
          path: ${{ runner.temp }}/report.json
