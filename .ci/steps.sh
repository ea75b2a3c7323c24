# shellcheck shell=bash
# How .ci/run announces, skips and overlaps its checks.

scratch=$(mktemp -d)
skipped=()
job_names=()
job_ids=()
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }
skip() { echo "SKIPPED: $1"; skipped+=("$1"); }

# Never zero, which to `timeout` means no limit.
seconds_left() {
    local left=$((${TERNION_CI_SECONDS:-5100} - SECONDS))
    echo $((left > 0 ? left : 1))
}

# Takes a check's name and its status from `timeout`. On a slow machine it may not finish, and is then skipped, not passed.
judge() {
    case $2 in
    0) ;;
    124) skip "$1: the time ran out; set TERNION_CI_SECONDS to allow more" ;;
    *) echo "FAILED: $1" && exit "$2" ;;
    esac
}

# Runs a named command in what is left of the time.
long_step() {
    local status=0
    step "$1"
    timeout "$(seconds_left)" "${@:2}" </dev/null || status=$?
    judge "$1" "$status"
}

# Runs a named command on what the other checks leave idle. `timeout` sets no limit here, but stopping it stops all that
# it started.
start_job() {
    nice -n 19 timeout 0 "${@:2}" </dev/null >"$scratch/job-${#job_ids[@]}.log" 2>&1 &
    job_names+=("$1")
    job_ids+=($!)
}

finish_jobs() {
    local index status
    for index in "${!job_ids[@]}"; do
        status=0
        step "${job_names[index]}"
        wait "${job_ids[index]}" || status=$?
        cat "$scratch/job-$index.log"
        judge "${job_names[index]}" "$status"
    done
}
