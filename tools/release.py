#!/usr/bin/env python3
"""Builds a wheel and an archive for this machine, in dist/. It needs Rust, and maturin on the path."""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
# The names that each shell looks for.
COMPLETIONS = {"bash": "ternion.bash", "zsh": "_ternion", "fish": "ternion.fish", "powershell": "_ternion.ps1"}
NOTICE_NAMES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")


def output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def third_party_notices(host: str) -> str:
    """The terms of every crate that is linked in. Each distinct text comes once, after the crates that have it."""
    tree = output("cargo", "tree", "--locked", "-p", "ternion", "-e", "normal,no-proc-macro", "--prefix", "none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = json.loads(output("cargo", "metadata", "--locked", "--format-version", "1", "--filter-platform", host))
    texts: dict[str, list[str]] = {}
    for crate in metadata["packages"]:
        name, version = crate["name"], crate["version"]
        if crate["source"] is None or (name, f"v{version}") not in linked:
            continue
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        found = [it.read_text("utf-8") for it in files if it.is_file() and it.name.upper().startswith(NOTICE_NAMES)]
        for text in found or ["These packages hold no text of their licences; their sources do."]:
            heading = f"{name} {version} ({crate['license']}), https://crates.io/crates/{name}/{version}"
            texts.setdefault(text.strip(), []).append(heading)
    texts[(ROOT / "crates/ternion-plan/lattices/LICENSE").read_text("utf-8").strip()] = [
        "The lattices of GGUF's IQ types"
    ]
    return "\n\n".join("\n".join(["=" * 79, *crates, "", text]) for text, crates in texts.items()) + "\n"


def main() -> None:
    if shutil.which("maturin") is None:
        sys.exit("maturin is not on the path; run `pip install maturin`")
    host = output("rustc", "--print", "host-tuple").strip()
    (ROOT / "LICENSE-THIRD-PARTY").write_text(third_party_notices(host), "utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        output("maturin", "build", "--release", "--out", scratch)
        [wheel] = Path(scratch).glob("*.whl")
        folder = Path(scratch) / f"ternion-{wheel.name.split('-')[1]}-{host}"
        (folder / "completions").mkdir(parents=True)
        with zipfile.ZipFile(wheel) as contents:
            [packed] = [name for name in contents.namelist() if ".data/scripts/" in name]
            binary = folder / Path(packed).name
            binary.write_bytes(contents.read(packed))
        binary.chmod(0o755)
        for shell, name in COMPLETIONS.items():
            (folder / "completions" / name).write_text(output(binary, "completions", shell), "utf-8")
        for path in [ROOT / "README.md", *ROOT.glob("LICENSE-*")]:
            shutil.copy(path, folder)
        for name in ["docs", "models"]:
            shutil.copytree(ROOT / name, folder / name)
        kind = "zip" if "windows" in host else "gztar"
        print(shutil.make_archive(str(DIST / folder.name), kind, scratch, folder.name))
        print(shutil.copy(wheel, DIST))


if __name__ == "__main__":
    main()
