#!/bin/sh
# A movable trainer without Python. Its model is one number, which gradient descent moves to the mean label.
set -eu

say() {
    echo "$1" > "$TACL_REPORTS"
    read -r answer < "$TACL_ANSWERS"
}

if [ -n "$TACL_RESUME" ]; then
    guess=$(cat "$TACL_RESUME/guess")
elif [ -n "$TACL_BASE" ]; then
    guess=$(cat "$TACL_BASE/guess")
else
    guess=0
fi

say start
epoch=$TACL_FIRST_EPOCH
while [ "$epoch" -lt "$TACL_EPOCHS" ]; do
    guess=$(while IFS= read -r file; do awk 'NR > 1' "$file"; done < "$TACL_DATA" |
        awk -F, -v guess="$guess" '{ error += $NF - guess } END { printf "%.17g", guess + 0.5 * error / NR }')
    epoch=$((epoch + 1))
    say "epoch $epoch"
    if [ "$answer" = save ]; then
        echo "$guess" > "$TACL_CHECKPOINT/guess"
        say saved
        if [ "$answer" = exit ]; then exit 0; fi
    fi
done

echo "$guess" > "$TACL_OUT/guess"
