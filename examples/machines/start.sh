#!/bin/sh
# Clones REPO_URL, an https URL with no token in it, and runs gbfleet there with these arguments.
set -eu
# Without a ledger, each machine would do every item and spend a budget of its own.
: "${GBFLEET_LEDGER:?}" "${REPO_URL:?}" "${GH_TOKEN:?}"

# The token goes to the repo's host alone, and is in no file or argument.
host=${REPO_URL%"/${REPO_URL#*://*/}"}
# shellcheck disable=SC2016 # git's shell expands it.
git config --global "credential.$host.helper" '!printf "username=x-access-token\npassword=%s\n" "$GH_TOKEN" #'

# All branches and history: a wave resumes from what the others pushed.
git clone --quiet --recurse-submodules -- "$REPO_URL" "$HOME/repo"
cd "$HOME/repo"
# In place of this shell, which would not pass SIGTERM on.
exec gbfleet "$@"
