"""check.py UNIT FLAG...: fails for a public name that UNIT's tests or the reference leave out."""

import re
import sys
from collections import defaultdict
from pathlib import Path

from clang import cindex
from public_names import Name, places_used, public_names

REFERENCE = Path("docs/reference.md")
# The reference explains `Role` once, and the standard what an iterator has.
COMMON = {"Role", "value_type", "difference_type"}


def words_by_name() -> dict[str, set[str]]:
    """For each name in the first cell of a row, all the code words of that row."""

    def code_words(text: str) -> set[str]:
        return {word for code in re.findall("`(.*?)`", text) for word in re.findall(r"\w+", code)}

    words = defaultdict(set)
    for row in REFERENCE.read_text().splitlines():
        if row.startswith("| "):
            for name in code_words(row.split(" | ")[0]):
                words[name] |= code_words(row)
    return words


def is_listed(name: Name, words: dict[str, set[str]]) -> bool:
    owner, *members = (part for part in name.path if part not in ("role", "scaling", "testing"))
    wanted = {part for part in members if part not in COMMON and not part.startswith("operator")}
    return owner in words and wanted <= words[owner]


def main() -> int:
    unit = cindex.Index.create().parse(sys.argv[1], sys.argv[2:])
    faults = [str(note) for note in unit.diagnostics if note.severity >= cindex.Diagnostic.Error]
    names = sorted(public_names(unit.cursor), key=lambda name: (name.path, name.place))
    used = places_used(unit.cursor, "surface")
    words = words_by_name()
    for name in names:
        where = f"{name.place}: ddp::{'::'.join(name.path)}"
        if name.place not in used:
            faults.append(f"{where} is used by no test of the surface")
        if not is_listed(name, words):
            faults.append(f"{where} is not in {REFERENCE}")
    known = {part for name in names for part in name.path} | {"role", "scaling", "testing"}
    faults += [
        f"{REFERENCE} lists {word}, which does not exist"
        for word in words
        if word not in known and not word.startswith("DDP_")
    ]
    print(*faults, f"{len(names)} public names, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
