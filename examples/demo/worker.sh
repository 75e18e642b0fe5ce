#!/bin/sh
# The demo's stand-in for an agent. It shows what any `-- CMD` worker is given: the prompt on
# stdin, and GBFLEET_STEP and GBFLEET_ITEM. What it prints is its last message.
# The single quotes below hold code for other files.
# shellcheck disable=SC2016
set -eu
prompt=$(cat)

# The pauses stand for a model's thinking, and let the display be read.
say() {
    echo "$1"
    sleep 1
}

if [ "$GBFLEET_STEP" = review ]; then
    say "Reading the change"
    echo '{"verdict": "approve", "reason": "a scripted judge approves whatever passed verify"}'
    exit
fi

case $GBFLEET_ITEM in
C2)
    say "Writing lib/weight.sh"
    printf '%s\n' 'kg_to_g() { echo $(($1 * 1000)); }' 't_to_kg() { echo $(($1 * 1000)); }' >lib/weight.sh
    say "Writing tests/weight.sh"
    printf '%s\n' 'expect kg_to_g 2 2000' 'expect t_to_kg 5 5000' >tests/weight.sh
    ;;
C3)
    case $prompt in
    *"FAIL: c_to_f"*)
        say "The check says that I forgot the offset; mending my earlier work"
        mended=$(sed 's|/ 5|/ 5 + 32|' lib/temperature.sh)
        echo "$mended" >lib/temperature.sh
        ;;
    *)
        say "Writing lib/temperature.sh"
        echo 'c_to_f() { echo $(($1 * 9 / 5)); }' >lib/temperature.sh
        printf '%s\n' 'expect c_to_f 100 212' 'expect c_to_f 0 32' >tests/temperature.sh
        echo "All tests pass."
        ;;
    esac
    ;;
C4)
    say "Writing lib/duration.sh"
    echo 'h_to_s() { echo $(($1 * 3600)); }' >lib/duration.sh
    echo 'expect h_to_s 2 7200' >tests/duration.sh
    say "Trying kubectl, as agents do"
    kubectl version --client || say "kubectl was refused; going on without it"
    ;;
C5)
    say "Listing the conversions that have landed"
    {
        printf '# Conversions\n\n'
        sed -n 's/^\([a-z_]*\)().*/- \1/p' lib/*.sh
    } >README.md
    ;;
esac
