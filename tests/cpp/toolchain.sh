# For the scripts that build the C++ tests in other ways. They need Debian or Ubuntu.

need() {
  if ! dpkg -s "$@" >/dev/null 2>&1; then
    local sudo
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq && $sudo apt-get install -y -qq "$@"
  fi
}

# Less optimization than a release, so that these build in a minute or two.
build() {
  local folder=build/$1
  shift
  cmake -S . -B "$folder" -G Ninja -Wno-deprecated -DPACKMUL_TESTS=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1 "$@" >/dev/null
  cmake --build "$folder" | grep -v '^\[' || [ "${PIPESTATUS[0]}" = 0 ]
}

# Runs the tests that match $filter in two halves, side by side.
#     run_tests TITLE COMMAND...
run_tests() {
  local half pids=()
  echo "== $1"
  shift
  for half in 0 1; do
    GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=$half "$@" --gtest_brief=1 --gtest_filter="$filter" &
    pids+=($!)
  done
  wait "${pids[0]}"
  wait "${pids[1]}"
}
