"""check.py UNIT FLAG...: fails for a public name without a test, a comment or an index entry."""

import re
import sys
from pathlib import Path

from clang import cindex
from public_names import Name, places_used, public_names

REFERENCE = Path("docs/reference.md")
NAMESPACES = {"role", "scaling", "testing"}


def listed_names() -> set[str]:
    """Returns the code words in the last cell of each row of the index's tables."""
    rows = (row for row in REFERENCE.read_text().splitlines() if row.startswith("| "))
    codes = (code for row in rows for code in re.findall("`(.*?)`", row.split(" | ")[-1]))
    return {word for code in codes for word in re.findall(r"\w+", code)}


def top_level_name(name: Name) -> str:
    """Returns the name under which the index lists a declaration: for a member, its class."""
    return next(part for part in name.path if part not in NAMESPACES)


def main() -> int:
    unit = cindex.Index.create().parse(sys.argv[1], sys.argv[2:])
    faults = [str(note) for note in unit.diagnostics if note.severity >= cindex.Diagnostic.Error]
    names = sorted(public_names(unit.cursor), key=lambda name: (name.path, name.place))
    used = places_used(unit.cursor, "surface")
    listed = listed_names()
    commented = {name.path for name in names if name.has_comment}  # Overloads may share one.
    for name in names:
        where = f"{name.place}: ddp::{'::'.join(name.path)}"
        if name.place not in used:
            faults.append(f"{where} is used by no test of the surface")
        if name.needs_comment and name.path not in commented:
            faults.append(f"{where} has no /// comment")
        if top_level_name(name) not in listed:
            faults.append(f"{where} is not in {REFERENCE}")
    known = {part for name in names for part in name.path} | NAMESPACES
    faults += [
        f"{REFERENCE} lists {word}, which does not exist"
        for word in sorted(listed)
        if word not in known and not word.startswith("DDP_")
    ]
    print(*faults, f"{len(names)} public names, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
