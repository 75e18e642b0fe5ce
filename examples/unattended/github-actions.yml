# Save as .github/workflows/gbfleet.yml. It needs the secret ANTHROPIC_API_KEY, the variable
# GBFLEET_GIT_URL (where gbfleet's source is), and the setting that lets Actions create pull requests.
name: gbfleet
on:
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:

# The lock cannot reach from one runner to another.
concurrency: gbfleet

permissions:
  contents: write
  pull-requests: write

jobs:
  wave:
    runs-on: ubuntu-latest
    # Longer than --deadline, so that the wave saves and pushes its work first.
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v7
        with:
          # A wave resumes from the branches that the last one pushed.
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
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          GITHUB_TOKEN: ${{ github.token }}
          GIT_AUTHOR_NAME: gbfleet
          GIT_AUTHOR_EMAIL: gbfleet@users.noreply.github.com
        # Cancelling a run signals only the step's first process, and kills it ten seconds later.
        run: exec gbfleet until --push --adapter claude --budget 5M --deadline 5h >"$RUNNER_TEMP/report.json"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report
          path: ${{ runner.temp }}/report.json
