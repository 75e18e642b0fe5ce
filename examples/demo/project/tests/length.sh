# shellcheck shell=sh
expect km_to_m 3 3000
