#!/usr/bin/env bash
# Installs the committed bbp from a wheel and from a git URL, and uses each away from the checkout.
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
PYTHONPATH="$checkout/tests/helpers" "$python" -c 'import tiny; tiny.save_run("run"); tiny.write_text()'
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

for package in dist/*.whl "git+file://$checkout"; do
    rm -rf env cache bbp.db
    "$python" -m venv env
    env/bin/pip install --quiet --no-deps "$package"
    # Borrow torch and the rest. A folder named in a .pth file does not bring the editable bbp along.
    echo "$libraries" >"$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/libraries.pth"
    env/bin/python -c 'import bbp, sys; sys.exit("/env/" not in bbp.__file__)'
    BBP_CACHE=cache env/bin/bbp eval run --text text.txt --length 24 2>eval.log | grep checkpoint-30 >/dev/null
    ! command -v cc >/dev/null || compgen -G 'cache/native-*.so' >/dev/null
    env/bin/bbp stats persistence --json | grep endpoint_rho >/dev/null
    env/bin/bbp eval --study paper --dry-run | grep 1,290 >/dev/null
    env/bin/bbp import --example >/dev/null
    env/bin/bbp report --trajectory run >/dev/null 2>&1
    echo "bbp works from $package"
done
