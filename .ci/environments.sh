# Shared by the scripts beside this one.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONDONTWRITEBYTECODE # or every worker compiles torch again

new_environment() { # NAME PYTHON
    "$2" -m venv "$scratch/$1"
    source "$scratch/$1/bin/activate"
}

stage() { # TITLE
    echo "== $1 (at $((SECONDS / 60)) min $((SECONDS % 60)) s)"
}
