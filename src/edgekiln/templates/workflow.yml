# Builds each target on a machine of its own. The jobs share their work through DVC's remote and its run cache.
#
# In the repository's settings, set:
#   the variable EDGEKILN_INSTALL    what pip installs, such as: edgekiln[s3] @ git+https://HOST/edgekiln.git@TAG
#   the secrets of your DVC remote   those below are for S3
# Images go to this repository's own container registry, so each is built once.
name: edgekiln

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: edgekiln-${{ github.ref }}
  cancel-in-progress: true

env:
  EDGEKILN_INSTALL: ${{ vars.EDGEKILN_INSTALL }}
  EDGEKILN_RUNTIME: docker
  AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
  AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}

defaults:
  run:
    shell: bash
    # The project's folder in the repository.
    working-directory: .

jobs:
  # What a model's targets share is built once, here.
  models:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    outputs:
      targets: ${{ steps.list.outputs.targets }}
    steps:
      - uses: actions/checkout@v6
      - name: Set up
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          python3 -m venv "$RUNNER_TEMP/edgekiln"
          "$RUNNER_TEMP/edgekiln/bin/pip" install --quiet "${EDGEKILN_INSTALL:?set this repository variable}"
          echo "$RUNNER_TEMP/edgekiln/bin" >> "$GITHUB_PATH"
          echo "EDGEKILN_REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
      # A toolchain with a conda.lock is built with micromamba, which GitHub's runners lack.
      - name: Install micromamba
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Share the images
        run: edgekiln toolchain push
      - name: Build
        run: edgekiln build --pull --push prepare calibrate
      - name: List the targets
        id: list
        run: |
          targets=$(edgekiln build --list)
          echo "targets=$targets" >> "$GITHUB_OUTPUT"

  target:
    needs: models
    # GitHub fails a job whose matrix is empty.
    if: ${{ needs.models.outputs.targets != '[]' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: read
    strategy:
      fail-fast: false
      matrix:
        target: ${{ fromJSON(needs.models.outputs.targets) }}
    steps:
      - uses: actions/checkout@v6
      - name: Set up
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          python3 -m venv "$RUNNER_TEMP/edgekiln"
          "$RUNNER_TEMP/edgekiln/bin/pip" install --quiet "$EDGEKILN_INSTALL"
          echo "$RUNNER_TEMP/edgekiln/bin" >> "$GITHUB_PATH"
          echo "EDGEKILN_REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
      - name: Build
        env:
          TARGET: ${{ matrix.target }}
        run: edgekiln build --pull --push "$TARGET"

  assemble:
    needs: [models, target]
    # This runs also when there was no target to build.
    if: ${{ !cancelled() && !failure() }}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
        with:
          # Each target is compared with what it was before the change.
          fetch-depth: 0
      - name: Set up
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          python3 -m venv "$RUNNER_TEMP/edgekiln"
          "$RUNNER_TEMP/edgekiln/bin/pip" install --quiet "$EDGEKILN_INSTALL"
          echo "$RUNNER_TEMP/edgekiln/bin" >> "$GITHUB_PATH"
          echo "EDGEKILN_REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
      - name: Build
        run: edgekiln build --pull --push
      # This page has none of the holdout's pictures, unless params.yaml has `report: {images: true}`.
      - name: Keep the report
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: |
            **/report/shared.html
            **/dvc.lock
      - name: Gate
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          # A branch's first push has no commit before it, and a forced one may have dropped that commit.
          against=()
          if git cat-file -e "${BASE:-}^{commit}" 2>/dev/null; then against=(--against "$BASE"); fi
          edgekiln check --md "${against[@]}" | tee "$RUNNER_TEMP/comment.md" "$GITHUB_STEP_SUMMARY"
      - name: Comment
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}
        run: |
          [ -s "$RUNNER_TEMP/comment.md" ] || exit 0
          # The marker tells this workflow's comment from those of other bots.
          marker='<!-- edgekiln check -->'
          { echo "$marker"; cat "$RUNNER_TEMP/comment.md"; } > "$RUNNER_TEMP/body.md"
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours=".[] | select(.user.login == \"github-actions[bot]\" and (.body | startswith(\"$marker\"))) | .id"
          id=$(gh api "$issues/$NUMBER/comments" --paginate --jq "$ours" | tail -n 1)
          if [ -n "$id" ]; then
            gh api "$issues/comments/$id" --method PATCH --field "body=@$RUNNER_TEMP/body.md" --silent
          else
            gh api "$issues/$NUMBER/comments" --method POST --field "body=@$RUNNER_TEMP/body.md" --silent
          fi
