# From the top of gbfleet's source:
#   docker build -f examples/machines/Dockerfile -t gbfleet:0.19.0 .
FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM node:26-trixie-slim
# Add what your project's setup and verify commands need.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git git-lfs tini \
    && rm -rf /var/lib/apt/lists/*
# Or @openai/codex, @google/gemini-cli, @qwen-code/qwen-code or opencode-ai. gbfleet uses the one that it finds.
ARG AGENT=@anthropic-ai/claude-code@2.1.361
RUN npm install --global "$AGENT" && npm cache clean --force
COPY --from=build /built/bin/ /usr/local/bin/
COPY examples/machines/start.sh /usr/local/bin/

# By number, so that Kubernetes can tell that it is not root.
USER 1000:1000
ENV HOME=/home/node
# tini passes SIGTERM on, and reaps orphans, which gbfleet does only for its jobs.
ENTRYPOINT ["tini", "--", "sh", "/usr/local/bin/start.sh"]
