#!/bin/sh
# Print the path of an interpreter of Python VERSION (major.minor), or exit 1 with installation instructions.
# Usage: find-python.sh VERSION [CANDIDATE ...]
# Without CANDIDATE arguments, search PATH and then the interpreters that pyenv and uv manage.
set -u
version=$1
shift

list_candidates() {
    if [ $# -gt 0 ]; then
        printf '%s\n' "$@"
        return
    fi
    IFS=:
    for name in "python$version" python3 python; do
        for directory in $PATH; do
            echo "$directory/$name"
        done
    done
    printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version"*/bin/python
    uv python find --system "$version" 2>/dev/null
}

# Run each candidate, because a pyenv shim exists, and fails, when its version is not selected.
# Free-threaded builds are excluded: several dependencies have no wheels for them.
probe='import sys, sysconfig
if "%d.%d" % sys.version_info[:2] == sys.argv[1] and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    print(sys.executable)'

candidates=$(list_candidates "$@")
while IFS= read -r candidate; do
    if executable=$("$candidate" -c "$probe" "$version" 2>/dev/null </dev/null) && [ -n "$executable" ]; then
        echo "$executable"
        exit 0
    fi
done <<END
$candidates
END

if [ $# -gt 0 ]; then
    echo "$* is not a working Python $version interpreter." >&2
    exit 1
fi
cat >&2 <<END
Python $version was not found. Install it with one of these commands, or from https://www.python.org/downloads/:
  uv python install $version
  pyenv install $version
If it is installed outside PATH, pass its path: make PYTHON=/path/to/python$version TARGET
END
exit 1
