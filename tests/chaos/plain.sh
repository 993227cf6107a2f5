#!/bin/sh
# The model is every row that it has been given, and a checksum.
set -eu
if [ -n "$TACL_BASE" ]; then cat "$TACL_BASE/rows"; fi > "$TACL_OUT/rows"
while IFS= read -r file; do tail -n +2 "$file" >> "$TACL_OUT/rows"; done < "$TACL_DATA"
sleep "$PAUSE_S"
md5sum < "$TACL_OUT/rows" | cut -c1-32 > "$TACL_OUT/sum"
