# Shared by the scripts beside this one.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONDONTWRITEBYTECODE # or every worker compiles torch again

new_environment() { # NAME PYTHON
    "$2" -m venv "$scratch/$1"
    source "$scratch/$1/bin/activate"
    pip install -q uv
}

install_torch() {
    # A CPU build, where pip is offered one, saves gigabytes.
    pip install -q --no-compile "torch==2.13.0+cpu" 2>/dev/null || uv pip install -q torch
}
