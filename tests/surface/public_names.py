"""Finds the library's public names in a parsed translation unit, and the uses of them."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass

from clang.cindex import AccessSpecifier, Cursor, CursorKind

CLASSES = {CursorKind.CLASS_DECL, CursorKind.STRUCT_DECL, CursorKind.CLASS_TEMPLATE}
FUNCTIONS = {
    CursorKind.FUNCTION_DECL,
    CursorKind.FUNCTION_TEMPLATE,
    CursorKind.CXX_METHOD,
    CursorKind.CONSTRUCTOR,
    CursorKind.CONVERSION_FUNCTION,
}
OTHERS = {
    CursorKind.CONCEPT_DECL,
    CursorKind.ENUM_CONSTANT_DECL,
    CursorKind.ENUM_DECL,
    CursorKind.FIELD_DECL,
    CursorKind.TYPE_ALIAS_DECL,
    CursorKind.TYPE_ALIAS_TEMPLATE_DECL,
    CursorKind.VAR_DECL,
}
HIDDEN = {AccessSpecifier.PRIVATE, AccessSpecifier.PROTECTED}


@dataclass(frozen=True)
class Name:
    """One declaration. Each overload has its own."""

    path: tuple[str, ...]
    """Below `ddp`, as in `("World", "sum")`."""
    place: str
    needs_comment: bool
    """Whether it is a class, a function or a concept."""
    has_comment: bool


def has_comment(cursor: Cursor) -> bool:
    """libclang finds no comment for a function with an `auto` parameter, so this reads the file."""
    above = linecache.getline(str(cursor.location.file), cursor.location.line - 1)
    return bool(cursor.raw_comment) or above.lstrip().startswith("///")


def place_of(cursor: Cursor) -> str:
    """Identifies a declaration, and all that is instantiated from it."""
    where = (cursor.get_definition() or cursor).location
    return f"{where.file}:{where.line}:{where.column}"


def is_implied(cursor: Cursor) -> bool:
    """Whether nobody would name it: a special member, a deduction guide or a deleted function."""
    if cursor.kind not in FUNCTIONS:
        return False
    return (
        cursor.is_deleted_method()
        or cursor.is_default_method()
        or cursor.is_copy_constructor()
        or cursor.is_move_constructor()
        or cursor.spelling == "operator="
        or cursor.spelling.startswith("<deduction guide")
    )


def bases_in_detail(cursor: Cursor) -> Iterator[Cursor]:
    for base in cursor.get_children():
        if base.kind != CursorKind.CXX_BASE_SPECIFIER or base.access_specifier in HIDDEN:
            continue
        for part in base.get_children():
            if part.kind in (CursorKind.TYPE_REF, CursorKind.TEMPLATE_REF):
                if part.referenced.semantic_parent.spelling == "detail":
                    yield part.referenced.get_definition()
                break


def names_in(scope: Cursor, path: tuple[str, ...] = ()) -> Iterator[Name]:
    """What a namespace, a class or an enumeration offers, with what it inherits from `detail`."""
    for cursor in scope.get_children():
        if cursor.access_specifier in HIDDEN or cursor.semantic_parent is None:
            continue
        if cursor.kind == CursorKind.NAMESPACE:
            if cursor.spelling != "detail":
                yield from names_in(cursor, (*path, cursor.spelling))
            continue
        is_defined_elsewhere = cursor.semantic_parent.canonical != scope.canonical
        if (
            is_defined_elsewhere
            or is_implied(cursor)
            or (cursor.kind in CLASSES and not cursor.is_definition())
        ):
            continue
        if cursor.kind in CLASSES | FUNCTIONS | OTHERS:
            own = (*path, cursor.spelling.split("<")[0])
            needs_comment = cursor.kind in CLASSES | FUNCTIONS | {CursorKind.CONCEPT_DECL}
            yield Name(own, place_of(cursor), needs_comment, has_comment(cursor))
            if cursor.kind in CLASSES or cursor.kind == CursorKind.ENUM_DECL:
                yield from names_in(cursor, own)
    for base in bases_in_detail(scope):
        yield from (name for name in names_in(base, path) if name.path[-1] != base.spelling)


def public_names(unit: Cursor) -> set[Name]:
    libraries = (cursor for cursor in unit.get_children() if cursor.kind == CursorKind.NAMESPACE)
    return {name for scope in libraries if scope.spelling == "ddp" for name in names_in(scope)}


def places_used(unit: Cursor, word: str) -> set[str]:
    """Of the declarations used by the unit's own file, and by those with `word` in their paths."""
    used = set()
    for top in unit.get_children():
        file = str(top.location.file)
        if file == unit.spelling or word in file:
            referred = (cursor.referenced for cursor in top.walk_preorder())
            used |= {place_of(cursor) for cursor in referred if cursor is not None}
    return used
