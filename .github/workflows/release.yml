# A tag such as v0.19.0 drafts a release with binaries for Linux and macOS.
name: release
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          # The oldest runners, so that the binaries need the oldest C library.
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    env:
      NAME: gbfleet-${{ github.ref_name }}-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v7
      - run: rustup update stable && rustup default stable
      - run: cargo build --release --locked
      - name: Check the version, and run a wave
        run: |
          test "$(target/release/gbfleet --version)" = "gbfleet ${GITHUB_REF_NAME#v}"
          target/release/gbfleet demo
      - name: Pack
        run: |
          mkdir "$NAME"
          cp target/release/gbfleet target/release/gbagent README.md LICENSE-APACHE "$NAME"
          target/release/gbfleet man --dir "$NAME/man"
          tar -czf "$NAME.tar.gz" "$NAME"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: gbfleet-*.tar.gz

  draft:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum gbfleet-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes gbfleet-*.tar.gz SHA256SUMS
