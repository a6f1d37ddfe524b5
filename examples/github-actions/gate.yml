# Runs the gate on each pull request, and posts how it compares with the branch that it would join.
# Copy this file to .github/workflows/, and change the three lines that say so.
name: Afterrun

# Never change this to pull_request_target, which would give a fork's code your model's key.
on: pull_request

permissions: {}

concurrency:
  group: afterrun-${{ github.event.pull_request.number }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    env:
      AFTERRUN_REPOSITORY: https://git.example.com/afterrun # Change this to your copy of Afterrun.
      INSTALL_AGENT: pip install -r requirements.txt # Change this to what installs your agent.
    steps:
      # This is the pull request merged into its base, so its first parent is the base.
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install the agent and Afterrun
        run: |
          bash -ec "$INSTALL_AGENT"
          git clone --quiet --depth 1 "$AFTERRUN_REPOSITORY" "$RUNNER_TEMP/clone"
          pip install "$RUNNER_TEMP/clone[llm]"

      - name: Run the tasks
        id: run
        env: &model
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }} # Change this to your provider's variables.
        run: |
          reports=$RUNNER_TEMP/reports status=0
          afterrun run --markdown "$reports/comment.md" --html "$reports/report.html" \
            --junit "$reports/junit.xml" --format json >"$RUNNER_TEMP/after.json" || status=$?
          echo "status=$status" >>"$GITHUB_OUTPUT"

      # The base gets the pull request's tasks and graders, so that only the agent differs.
      # Trouble with the base costs the comparison, and never changes the verdict.
      - name: Install the base
        id: base
        if: steps.run.outputs.status == '0' || steps.run.outputs.status == '1'
        continue-on-error: true
        run: |
          merged=$(git rev-parse HEAD)
          git checkout --quiet --force --detach HEAD^1
          git checkout --quiet "$merged" -- evals
          bash -ec "$INSTALL_AGENT"

      - name: Run the tasks on the base, and compare
        if: steps.base.outcome == 'success'
        continue-on-error: true
        env: *model
        run: |
          afterrun run --format json >"$RUNNER_TEMP/before.json" || true
          before=$(jq -er .run_id "$RUNNER_TEMP/before.json")
          after=$(jq -er .run_id "$RUNNER_TEMP/after.json")
          afterrun compare "$before" "$after" >"$RUNNER_TEMP/comparison.txt"

      - name: Write the comment
        run: |
          {
            printf '\n#### Compared with the base branch\n\n'
            if [ -s "$RUNNER_TEMP/comparison.txt" ]; then
              # Indented lines are a code block that no text can close, link from or mention from.
              jq -Rnr 'limit(60; inputs) | "    " + (.[:200] | gsub("\r"; " "))' \
                "$RUNNER_TEMP/comparison.txt"
            else
              echo "There is no comparison, since one of the two runs gave no result."
            fi
          } >>"$RUNNER_TEMP/reports/comment.md"
          cat "$RUNNER_TEMP/reports/comment.md" >>"$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        with:
          name: afterrun
          path: ${{ runner.temp }}/reports
          overwrite: true

      - name: Give the verdict
        env:
          STATUS: ${{ steps.run.outputs.status }}
        run: |
          case $STATUS in
            0) echo "The gate holds." ;;
            1) echo "::error::The agent failed the gate. See the summary." ;;
            *) echo "::error::Afterrun could not tell whether the agent passes. See the summary." ;;
          esac
          exit "$STATUS"

  # Only this job may write to the pull request, and it runs none of the pull request's code.
  # A fork's token cannot write at all, so its result is only in the gate's summary.
  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        continue-on-error: true
        with:
          name: afterrun

      - name: Post the comment, or update the earlier one
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          {
            echo "<!-- afterrun -->"
            cat comment.md || printf '### Afterrun: Could not tell.\n\nThe job broke. See its log.\n'
          } >body.md
          issues=repos/$GITHUB_REPOSITORY/issues
          earlier=$(gh api --paginate "$issues/$NUMBER/comments" | jq -rn '
            last(inputs[] | select(.user.login == "github-actions[bot]")
              | select(.body | startswith("<!-- afterrun -->")) | .id) // empty')
          if [ -n "$earlier" ]; then
            gh api --silent --method PATCH "$issues/comments/$earlier" --field body=@body.md
          else
            gh api --silent --method POST "$issues/$NUMBER/comments" --field body=@body.md
          fi
