#!/bin/sh
# Stands in for a command that reaches outside the repository. It is linked under each denied name.
name=${0##*/}
# Only the name is noted: arguments can hold secrets.
if [ -n "${GBFLEET_REFUSED:-}" ]; then
    printf '%s\n' "$name" >>"$GBFLEET_REFUSED"
fi
cat >&2 <<MESSAGE
gbfleet refused to run $name: it acts on systems outside this worktree, where this job ends.
Do not look for another way to run it. If the item cannot be done without it, say that you are blocked.
(The person who runs gbfleet can permit it with --allow $name.)
MESSAGE
exit 126
