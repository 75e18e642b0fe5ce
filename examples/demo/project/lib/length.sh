# shellcheck shell=sh
km_to_m() { echo $(($1 * 1000)); }
